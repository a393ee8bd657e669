"""What the diagnosis concludes about one tensor, and the cut that a rule may be asked to name."""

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
    way: tuple[str, ...] = ()  # the ops from the cut onwards
    places: Places = ()  # other lines that take part, by role
    verified: bool = False
    step: int | None = None
    passage: str = ""  # of a cut: how its reason goes on after "feeds the output"
    unverified: str = ""  # a note on why the engine could not be asked
    may_be_meant: bool = False  # so the fix ends with what to do if it is
    raises: bool = False  # backward does, or would
    so_far: bool = False  # later steps may refute it
    same_fault: frozenset[Place] = frozenset()  # of a warning: a failure there explains it too
    order: int = 0  # of `frozen`: when that happened
    has_later_cut: bool = False
    suits_caller: bool = False  # the fix needs no edit of the line, which may be a library's
    has_stopped: bool = False  # it learnt at first, and was frozen or no longer used later
    is_untrained: bool = False  # no optimizer holds it, so that a miss is no failure

    @property
    def is_sound(self) -> bool:
        """A gradient arrives, and no cause speaks against it."""
        return self.status == "reachable" and self.cause is None

    @property
    def is_cut(self) -> bool:
        return self.cause not in (None, Cause.FROZEN, *_VAGUE)

    @property
    def vagueness(self) -> int:
        """How little its cause tells. A cut, which tells most, counts as 0."""
        return _VAGUE.index(self.cause) + 1 if self.cause in _VAGUE else 0

    @property
    def advice(self) -> str | None:
        if_meant = " If the cut is meant, freeze what lies before it."
        return self.fix and self.fix + if_meant * self.may_be_meant

    def for_input_of_grad(self) -> Verdict:
        """Return it for a tensor that is passed to autograd.grad, which refuses a frozen one."""
        fix = self.fix or ""
        if self.may_be_meant:
            fix += " If the cut is meant, leave what lies before it out of `inputs`."
        elif "freeze" in fix:
            fix += " Leave whatever you freeze out of the `inputs` of autograd.grad."
        return dataclasses.replace(self, fix=fix or None, may_be_meant=False)

    def stripped(self) -> Verdict:
        """Equal at every step that has the same fault."""
        return (
            dataclasses.replace(self, site=self.site.stripped(), step=None) if self.cause else self
        )

    def as_warning(self, opening: str) -> Verdict:
        """For a cut that fails no weight. `opening` says what depends on them through it."""
        passage = f"They feed it {self.passage}" if self.passage else self.reason
        fix = f"{self.fix} If that is meant, end this line with `# gradwalk: ignore`."
        return dataclasses.replace(self, reason=f"{opening} {passage}", fix=fix, may_be_meant=False)

    def noting(self, *notes: str) -> Verdict:
        return dataclasses.replace(self, notes=(*self.notes, *notes)) if notes else self


REACHED = Verdict(status="reachable")

#: The causes which say only that a tensor took no part, the more telling first. They are no cuts.
IDLE = (Cause.DEAD_END, Cause.UNUSED)
_VAGUE = (*IDLE, Cause.UNDETERMINED)

_SPELLINGS = {
    "": "requires_grad_()",
    "data": ".data",
    "_local_scalar_dense": "item()",
    "is_nonzero": "bool()",
    "pickle": "pickling",
    "lift_fresh": "torch.tensor()",
}


def label(op: Op) -> str:
    """An op as the user would have written it."""
    if op.kind in (C.OpKind.CALL, C.OpKind.RESULT):
        return f"{op.name}.apply()"
    if op.kind == C.OpKind.REGION:
        return "a compiled region"
    return _SPELLINGS.get(op.name, f"{op.name}()")


def node_label(name: str) -> str:
    """SignBackward0 is sign(); a Function keeps its class name."""
    if generated := re.fullmatch(r"(.+)Backward\d\w*", name):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", generated[1]).lower() + "()"
    return {"CopyBackwards": "copy_()"}.get(name, name.removesuffix("Backward"))


def site_of(op: Op | None) -> Site:
    return op.site if op else Site()


def places(**by_role: Site) -> Places:
    return tuple((role, site.place) for role, site in by_role.items() if site.place)


def at(site: Site, quote: bool = True) -> str:
    place = site.nearest
    if place is None:
        return ""
    source = f" (`{place.source}`)" if quote and place.source else ""
    return f" at {os.path.basename(place.file)}:{place.line}{source}"


def with_callers(verdict: Verdict) -> Verdict:
    calls = ", and that".join(at(Site(place)) for place in verdict.site.callers)
    return verdict.noting(f"Its function was called{calls}.") if calls else verdict


@dataclasses.dataclass(frozen=True)
class Cut:
    """What a rule for cuts is given."""

    trace: Recording
    path: list[Op]  # the op that cuts, and those that follow it on the way to the output
    is_only: bool = True  # no other path is as good

    @property
    def op(self) -> Op:
        return self.path[0]

    @functools.cached_property
    def line(self) -> list[Op]:
        """The ops of the path that are in the cut's own statement, as in `h.detach().numpy()`."""
        first = self.op.site.nearest
        return list(itertools.takewhile(lambda op: _continues(first, op.site.nearest), self.path))

    def after(self, op: Op) -> Op | None:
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
        """`through` completes the usual reason, and `op` is the one to blame, if not the first."""
        only = "only " if self.is_only else ""
        passage = f"{only}through {through}. {more}".strip()
        op, first = op or self.op, self.op
        is_spelt = first.name in ("detach", "data") and not first.site.hides(first.name)
        if op is not first and is_spelt:
            fix += f" Remove the .{label(first).lstrip('.')} before it too."
        if flat := next((each for each in self.line if each.has_zero_derivative), None):
            fix = (
                f"{fix} The derivative of {label(flat)} is zero, so "
                "pass the gradient straight through it, with `x + (hard - x).detach()`."
            )
        reason = f"Everything before this line feeds the output {passage}"
        verdict = Verdict(cause, reason, fix, op.site, label(op), variant=variant, passage=passage)
        return dataclasses.replace(verdict, may_be_meant=may_be_meant and not flat)


_LONGEST_STATEMENT = 100  # lines


def _continues(first: Place | None, other: Place | None) -> bool:
    if first is None or other is None or first == other:
        return first == other
    if first.file != other.file or abs(first.line - other.line) > _LONGEST_STATEMENT:
        return False  # which spares parsing the file
    statement = source.statement_at(first)
    return statement is not None and statement is source.statement_at(other)
