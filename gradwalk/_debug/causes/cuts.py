"""Combine all the cuts on one path into one verdict, whose fix covers them all."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from gradwalk._debug.causes.rules import detached
from gradwalk._debug.causes.verdict import Cut, Verdict, at, label, with_callers
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op, Recording, Site
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.load import C

CutRule: TypeAlias = Callable[[Cut], Verdict | None]

_MOST_LISTED = 4
_MOST_FOLLOWED = 64  # A loop only repeats the same few cuts.


class Cuts:
    """Explains the cuts of one question by the given rules, and caches the verdicts."""

    def __init__(self, rules: Sequence[CutRule]) -> None:
        self._rules = rules
        self._first_verdicts: dict[tuple[int, int | None], Verdict] = {}
        self._cuts: dict[int, Cut] = {}
        self._later_verdicts: dict[tuple[int, bool], Verdict] = {}

    def name(self, cut: Cut) -> Verdict:
        """Return the verdict of the first rule that applies to this one cut."""
        verdict = next(verdict for rule in self._rules if (verdict := rule(cut)))
        # A function may be right to cut, and the mistake be the call of it, so name its callers.
        return with_callers(_for_the_caller(verdict))

    def first(self, case: Case) -> Verdict | None:
        """Return the verdict on the first cut on the input's best path, or None if it has none.

        The verdict has notes on later cuts, and on the cut of an equally good path.
        """
        trace, history = case.evidence.trace, case.history
        if trace is None or history is None or history.before_cut is None:
            return None
        key = history.before_cut, history.other_cut
        if key not in self._first_verdicts:
            self._first_verdicts[key] = self.at(trace, *key)
        return self._first_verdicts[key]

    def at(self, trace: Recording, value: int, other_value: int | None = None) -> Verdict:
        """Return the verdict on the cut after `value`, with a fix that covers later cuts too.

        `value` and `other_value` are an InputHistory's `before_cut` and `other_cut`.
        """
        cut = self._cut(trace, value)
        verdict = self.name(cut)
        if other_value is not None:
            other = self.name(Cut(trace, trace.path_through(other_value)))
            same_block = (
                other.cause is verdict.cause is Cause.NO_GRAD and other.root == verdict.root
            )
            is_named = other.cause is not Cause.UNDETERMINED and not same_block
            if is_named and other.site.nearest not in (None, verdict.site.nearest):
                note = f"Another way is cut too: {other.cause}, by {other.op}{at(other.site)}."
                verdict = self.name(Cut(trace, cut.path, is_only=False)).noting(note)
        later = list(
            itertools.islice(self._remaining_cuts(trace, value, verdict), _MOST_LISTED + 1)
        )
        after = [label(op) for op in cut.path[1:] if op.kind in (C.OpKind.COMPUTE, C.OpKind.CALL)]
        way = (verdict.op or str(verdict.cause), *after[:2])
        verdict = dataclasses.replace(followed_by(verdict, later), way=way)
        return detached.with_provisos(verdict, trace, value)

    def _cut(self, trace: Recording, value: int) -> Cut:
        """Return the Cut whose path starts at this value."""
        if value not in self._cuts:
            self._cuts[value] = Cut(trace, trace.path(value))
        return self._cuts[value]

    def _remaining_cuts(self, trace: Recording, value: int, first: Verdict) -> Iterator[Verdict]:
        """Yield a verdict on each later cut that would remain once all before it were fixed."""
        op = self._cut(trace, value).op
        calls = {op.site.instruction, first.site.instruction}
        blocks = {_block_of(op)}
        seen = {(first.cause, first.site.nearest, first.variant)}
        for _ in range(_MOST_FOLLOWED):
            following = trace.query.next_cut(value)
            if following is None:
                return
            value, op = following, self._cut(trace, following).op
            is_in_fixed_block = _block_of(op) in blocks - {None}
            only_by_block = is_in_fixed_block and op.computes and not op.is_discrete
            if op.site.instruction in calls or op.site.nearest is None or only_by_block:
                continue
            verdict = self._name_later_cut(trace, value, is_in_fixed_block)
            calls |= {op.site.instruction, verdict.site.instruction}
            blocks.add(_block_of(op))
            key = verdict.cause, verdict.site.nearest, verdict.variant
            if key not in seen:
                seen.add(key)
                yield verdict

    def _name_later_cut(self, trace: Recording, value: int, with_grad: bool) -> Verdict:
        """Return the verdict on a later cut. With `with_grad`, judge it as if grad mode were on."""
        if (value, with_grad) not in self._later_verdicts:
            head, *rest = self._cut(trace, value).path
            if with_grad:
                head = dataclasses.replace(head, grad_off=False, inference=False)
            self._later_verdicts[value, with_grad] = self.name(Cut(trace, [head, *rest]))
        return self._later_verdicts[value, with_grad]


def _block_of(op: Op) -> Site | None:
    """Return the site that turned grad mode off for this op, or an empty Site if it was not seen.

    Return None if grad mode was on, or if the op ran in a backward pass.
    """
    if op.engine or not (op.grad_off or op.inference):
        return None
    return op.grad_mode_off.site if op.grad_mode_off else Site()


def followed_by(first: Verdict, later: Sequence[Verdict]) -> Verdict:
    """Return the first cut's verdict, with notes and fixes added for the cuts that follow it."""
    if not later:
        return first
    notes, fixes, last = [], [first.fix or ""], first
    for index, each in enumerate(later[:_MOST_LISTED]):
        which = "A further" if index else "A second"
        notes.append(f"{which} cut follows: {each.cause}, by {each.op}{at(each.site)}.")
        # What a caller can do about one call of a library holds for all the cuts inside it.
        if not (each.site.package and last.site.package and each.site.place == last.site.place):
            is_here = each.site.nearest == last.site.nearest
            where = " on the same line" if is_here else at(each.site, quote=False)
            fixes.append(f"Then,{where}: {each.fix}")
        last = each
    if len(later) > _MOST_LISTED:
        notes.append("More cuts follow those.")
        fixes.append("Then ask again, for the cuts that remain.")
    return dataclasses.replace(
        first.noting(*notes),
        fix=" ".join(fixes),
        has_later_cut=any(each.site.nearest != first.site.nearest for each in later),
    )


def _for_the_caller(verdict: Verdict) -> Verdict:
    """Reword the fix for a cut inside an installed library, whose source the user cannot edit."""
    site = verdict.site
    if not site.package or site.nearest is None or verdict.suits_caller:
        return verdict
    option = "Look for an option of that call which keeps the graph."
    if condition := source.condition_at(site.nearest):
        option = f"It runs only if `{condition}`, so look for the argument or setting behind that."
    function = f"{site.nearest.function}()" if site.nearest.function else "that code"
    fix = (
        f"The cut is inside {site.package}. {option} If there is none, call your own version of "
        f"{function} in its place, with this change: {verdict.fix}"
    )
    return dataclasses.replace(verdict, fix=fix)
