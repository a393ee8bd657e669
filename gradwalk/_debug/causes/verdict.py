"""The verdict on one tensor, the cut that a rule is asked to explain, and helpers for wording."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
from typing import TypeAlias

from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.trace import Op, Recording, Site
from gradwalk._debug.report.finding import Cause, Place, Rule, Status
from gradwalk._walk.load import C

Places: TypeAlias = tuple[tuple[str, Place], ...]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a rule concludes about one tensor or one pass: the cause, reason, fix and site."""

    cause: Cause | None = None
    reason: str = ""  # names no tensor, so that it can speak for a whole group
    fix: str | None = None
    site: Site = Site()  # noqa: RUF009
    op: str | None = None
    status: Status = "unreachable"
    #: Verdicts of one cause at one place form a group. Give this where they need different fixes.
    variant: Rule | str = ""
    notes: tuple[str, ...] = ()
    root: Place | None = None  # a line that verdicts at several places have in common
    way: tuple[str, ...] = ()  # the names of the first ops from the cut onwards
    places: Places = ()  # other lines that take part, by role
    verified: bool = False  # a real backward pass has confirmed it
    step: int | None = None
    passage: str = ""  # for a cut, the part of the reason after "feeds the output"
    unverified: str = ""  # a note on why the engine could not be asked
    may_be_meant: bool = False  # the cut may be deliberate, so `advice` covers that case too
    raises: bool = False  # backward raises, or would raise
    so_far: bool = False  # later steps may refute it
    #: For a warning, the lines at which a failure would explain it too, and so make it redundant.
    same_fault: frozenset[Place] = frozenset()
    order: int = 0  # for a frozen tensor, the number of the op that froze it
    has_later_cut: bool = False  # another line cuts the same path, nearer to the output
    suits_caller: bool = False  # the fix needs no edit of the line, which may be a library's
    has_stopped: bool = False  # the weight learnt at first, and was later frozen or no longer used
    is_untrained: bool = False  # no optimizer holds the weight, so it may go without a gradient

    @property
    def is_sound(self) -> bool:
        """Return whether a gradient arrives, and no cause speaks against it."""
        return self.status == "reachable" and self.cause is None

    @property
    def is_cut(self) -> bool:
        """Return whether the cause is definite: not frozen, dead end, unused or undetermined."""
        return self.cause not in (None, Cause.FROZEN, *_VAGUE)

    @property
    def vagueness(self) -> int:
        """Return how little the cause tells. A cut tells most, and counts as 0."""
        return _VAGUE.index(self.cause) + 1 if self.cause in _VAGUE else 0

    @property
    def advice(self) -> str | None:
        """Return the fix as a report shows it, with what to do if the cut may be meant."""
        if self.fix and self.may_be_meant:
            return self.fix + " If the cut is meant, freeze what lies before it."
        return self.fix

    def for_input_of_grad(self) -> Verdict:
        """Return a copy whose fix suits an input of autograd.grad, which refuses a frozen one."""
        fix = self.fix or ""
        if self.may_be_meant:
            fix += " If the cut is meant, leave what lies before it out of `inputs`."
        elif "freeze" in fix:
            fix += " Leave whatever you freeze out of the `inputs` of autograd.grad."
        return dataclasses.replace(self, fix=fix or None, may_be_meant=False)

    def stripped(self) -> Verdict:
        """Return a copy that is equal at every step that has the same fault."""
        if not self.cause:
            return self
        return dataclasses.replace(self, site=self.site.stripped(), step=None)

    def as_warning(self, opening: str) -> Verdict:
        """Reword the verdict as a warning, for a cut that leaves no weight without a gradient.

        `opening` is the first sentence. It says what depends on the weights through the cut.
        """
        passage = f"They feed it {self.passage}" if self.passage else self.reason
        fix = f"{self.fix} If that is meant, end this line with `# gradwalk: ignore`."
        return dataclasses.replace(self, reason=f"{opening} {passage}", fix=fix, may_be_meant=False)

    def noting(self, *notes: str) -> Verdict:
        """Return the verdict with these notes added."""
        return dataclasses.replace(self, notes=(*self.notes, *notes)) if notes else self


#: The verdict on a tensor that gets a gradient, with nothing to remark.
REACHED = Verdict(status="reachable")

#: The causes that say only that a tensor took no part, the more specific first. They are not cuts.
IDLE = (Cause.DEAD_END, Cause.UNUSED)
_VAGUE = (*IDLE, Cause.UNDETERMINED)

#: What the user writes for the ops that have another name on the tape.
_LABELS = {
    "": "requires_grad_()",
    "data": ".data",
    "_local_scalar_dense": "item()",
    "is_nonzero": "bool()",
    "pickle": "pickling",
    "lift_fresh": "torch.tensor()",
}


def label(op: Op) -> str:
    """Return an op's name as the user would have written it."""
    if op.kind in (C.OpKind.CALL, C.OpKind.RESULT):
        return f"{op.name}.apply()"
    if op.kind == C.OpKind.REGION:
        return "a compiled region"
    return _LABELS.get(op.name, f"{op.name}()")


def node_label(name: str) -> str:
    """Return a node's name as an op's: SignBackward0 is sign(). A Function keeps its class name."""
    if generated := re.fullmatch(r"(.+)Backward\d\w*", name):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", generated[1]).lower() + "()"
    return {"CopyBackwards": "copy_()"}.get(name, name.removesuffix("Backward"))


def site_of(op: Op | None) -> Site:
    """Return where the op ran, or an empty Site if there is no op."""
    return op.site if op else Site()


def places(**by_role: Site) -> Places:
    """Return (role, place) pairs for `Verdict.places`, leaving out sites that have no line."""
    return tuple((role, site.place) for role, site in by_role.items() if site.place)


def at(site: Site, quote: bool = True) -> str:
    """Return " at file.py:12" for use in a sentence, or "" if the site has no line.

    With `quote`, the line's source follows in parentheses.
    """
    place = site.nearest
    if place is None:
        return ""
    source = f" (`{place.source}`)" if quote and place.source else ""
    return f" at {os.path.basename(place.file)}:{place.line}{source}"


def with_callers(verdict: Verdict) -> Verdict:
    """Add a note on the user's lines that called the verdict's function, if any are known."""
    calls = ", and that".join(at(Site(place)) for place in verdict.site.callers)
    return verdict.noting(f"Its function was called{calls}.") if calls else verdict


@dataclasses.dataclass(frozen=True)
class Cut:
    """An op that passes values on but no gradient, with the path after it. Cut rules take this."""

    trace: Recording
    path: list[Op]  # the op that cuts, and those that follow it on the way to the output
    is_only: bool = True  # False if an equally good path is cut elsewhere

    @property
    def op(self) -> Op:
        """Return the op that cuts."""
        return self.path[0]

    @functools.cached_property
    def line(self) -> list[Op]:
        """Return the ops of the path in the cut's own statement, as in `h.detach().numpy()`."""
        first = self.op.site.nearest
        return list(
            itertools.takewhile(lambda op: _in_same_statement(first, op.site.nearest), self.path)
        )

    def after(self, op: Op) -> Op | None:
        """Return the op that follows `op` on the path, or None if there is none."""
        return next((b for a, b in itertools.pairwise(self.path) if a is op), None)

    def verdict(
        self,
        cause: Cause,
        through: str,
        fix: str,
        variant: str,
        more: str = "",
        op: Op | None = None,
        may_be_meant: bool = False,
    ) -> Verdict:
        """Return a verdict on this cut.

        `through` completes "Everything before this line feeds the output only through ...", and
        `more` follows that sentence. `op` is the op to blame, if that is not the first on the path.
        """
        only = "only " if self.is_only else ""
        passage = f"{only}through {through}. {more}".strip()
        op, first = op or self.op, self.op
        is_explicit_detach = first.name in ("detach", "data") and not first.site.hides(first.name)
        if op is not first and is_explicit_detach:
            fix += f" Remove the .{label(first).lstrip('.')} before it too."
        flat = next((each for each in self.line if each.has_zero_derivative), None)
        if flat:
            fix = (
                f"{fix} The derivative of {label(flat)} is zero, so "
                "pass the gradient straight through it, with `x + (hard - x).detach()`."
            )
        reason = f"Everything before this line feeds the output {passage}"
        verdict = Verdict(cause, reason, fix, op.site, label(op), variant=variant, passage=passage)
        return dataclasses.replace(verdict, may_be_meant=may_be_meant and not flat)


_LONGEST_STATEMENT = 100  # lines


def _in_same_statement(first: Place | None, other: Place | None) -> bool:
    """Return whether two lines belong to the same statement."""
    if first is None or other is None or first == other:
        return first == other
    if first.file != other.file or abs(first.line - other.line) > _LONGEST_STATEMENT:
        return False  # This spares parsing the file.
    statement = source.statement_at(first)
    return statement is not None and statement is source.statement_at(other)
