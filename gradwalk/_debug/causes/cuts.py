"""All the cuts on one path, as one verdict whose fix covers them."""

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
_MOST_FOLLOWED = 64  # a loop repeats the same few


class Cuts:
    """Names the cuts of one question by the given rules, each only once."""

    def __init__(self, rules: Sequence[CutRule]) -> None:
        self._rules = rules
        self._firsts: dict[tuple[int, int | None], Verdict] = {}
        self._cuts: dict[int, Cut] = {}
        self._laters: dict[tuple[int, bool], Verdict] = {}

    def name(self, cut: Cut) -> Verdict:
        verdict = _for_the_caller(next(verdict for rule in self._rules if (verdict := rule(cut))))
        # A helper may be right to cut, and the call be the fault.
        return with_callers(verdict)

    def first(self, case: Case) -> Verdict | None:
        """The first cut on the input's best path, with notes on one beside it and on later ones."""
        trace, history = case.evidence.trace, case.history
        if trace is None or history is None or history.before_cut is None:
            return None
        key = history.before_cut, history.other_cut
        if key not in self._firsts:
            self._firsts[key] = self.at(trace, *key)
        return self._firsts[key]

    def at(self, trace: Recording, value: int, other_value: int | None = None) -> Verdict:
        """For an InputHistory's `before_cut` and `other_cut`."""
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
        later = list(itertools.islice(self._after(trace, value, verdict), _MOST_LISTED + 1))
        after = [label(op) for op in cut.path[1:] if op.kind in (C.OpKind.COMPUTE, C.OpKind.CALL)]
        way = (verdict.op or str(verdict.cause), *after[:2])
        verdict = dataclasses.replace(followed_by(verdict, later), way=way)
        return detached.with_provisos(verdict, trace, value)

    def _cut(self, trace: Recording, value: int) -> Cut:
        if value not in self._cuts:
            self._cuts[value] = Cut(trace, trace.path(value))
        return self._cuts[value]

    def _after(self, trace: Recording, value: int, first: Verdict) -> Iterator[Verdict]:
        """The cuts that would still be there once all before them were fixed."""
        op = self._cut(trace, value).op
        calls = {op.site.instruction, first.site.instruction}
        blocks, seen = {_block_of(op)}, {(first.cause, first.site.nearest, first.variant)}
        for _ in range(_MOST_FOLLOWED):
            if (following := trace.query.next_cut(value)) is None:
                return
            value, op = following, self._cut(trace, following).op
            is_in_fixed_block = _block_of(op) in blocks - {None}
            only_by_block = is_in_fixed_block and op.computes and not op.is_discrete
            if op.site.instruction in calls or op.site.nearest is None or only_by_block:
                continue
            verdict = self._later(trace, value, is_in_fixed_block)
            calls |= {op.site.instruction, verdict.site.instruction}
            blocks.add(_block_of(op))
            if (key := (verdict.cause, verdict.site.nearest, verdict.variant)) not in seen:
                seen.add(key)
                yield verdict

    def _later(self, trace: Recording, value: int, with_grad: bool) -> Verdict:
        if (value, with_grad) not in self._laters:
            head, *rest = self._cut(trace, value).path
            if with_grad:
                head = dataclasses.replace(head, grad_off=False, inference=False)
            self._laters[value, with_grad] = self.name(Cut(trace, [head, *rest]))
        return self._laters[value, with_grad]


def _block_of(op: Op) -> Site | None:
    """What has turned grad mode off for this op. An empty Site if that was not seen."""
    if op.engine or not (op.grad_off or op.inference):
        return None
    return op.grad_mode_off.site if op.grad_mode_off else Site()


def followed_by(first: Verdict, later: Sequence[Verdict]) -> Verdict:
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
    """An installed library's source is not the user's to edit."""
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
