"""A cut: values reach the output, and at one op no edge of the graph follows them."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from gradwalk._causes.verdict import Verdict, label
from gradwalk._evidence import source
from gradwalk._evidence.trace import Op, Recording
from gradwalk._report.finding import Cause, Place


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


def _continues(first: Place | None, other: Place | None) -> bool:
    if first is None or other is None or first == other:
        return first == other
    statement = source.statement_at(first)
    return statement is not None and statement is source.statement_at(other)
