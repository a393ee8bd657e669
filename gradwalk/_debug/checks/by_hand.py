"""Excuse a weight that no backward() reaches and no optimizer steps, if it is seen to change.

The program may step along what autograd.grad returns, or move it towards a copy that trains.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import updates
from gradwalk._debug.causes.verdict import IDLE, REACHED
from gradwalk._debug.checks.check import BackwardPass, Check, LogEntries, Loop, OptimizerStep
from gradwalk._debug.log.log import Log, LogEntry
from gradwalk._debug.log.weight import Weight, form_of, memory_of
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

#: One change may be a checkpoint that is loaded.
_LEAST_CHANGES = 2
#: A weight that is detached, or cut in a like way, has a fault even if noise or decay moves it.
_EXCUSED = (*IDLE, Cause.REPLACED, Cause.NO_GRAD, Cause.UNDETERMINED)


@dataclasses.dataclass(frozen=True)
class Changed(LogEntry):
    weight: int


@dataclasses.dataclass(frozen=True)
class Differentiated(LogEntry):
    """A call of autograd.grad was asked about these weights."""

    asked: frozenset[int]
    reached: frozenset[int]


class ChangedByHand(Check):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._last: dict[Weight, tuple[object, int | None]] = {}  # the form and the checksum
        self._changes = collections.Counter[Weight]()

    def after_pass(self, running: BackwardPass) -> LogEntries:
        if running.asked:
            pairs = zip(running.bound, running.evidence.facts, strict=True)
            reached = {weight for weight, facts in pairs if facts.live} & running.asked
            numbers = (frozenset(w.number for w in each) for each in (running.asked, reached))
            self.loop.log.see(running.step, Differentiated(*numbers))
        if self.loop.log.passes and self.loop.clock.is_due("changed by hand"):
            self._look()
        return ()

    def checkup(self, step: OptimizerStep) -> LogEntries:
        if self._last and step.number.bit_count() == 1:
            self._look()
        return ()

    def at_end(self, has_died: bool) -> LogEntries:
        if self._last and not has_died:
            self._look()
        return ()

    def _look(self) -> None:
        logs = self.loop.log.weights
        due = {
            weight: memory_of(subject)
            for weight, subject in self.loop.roster.everything().items()
            if requires_grad(subject.value)
            and not (weight.optimizer_handle and weight.optimizer_handle.steps)
            and not logs[weight.number].was_reached
            and self._changes[weight] < _LEAST_CHANGES
        }
        self._last = {weight: last for weight, last in self._last.items() if weight in due}
        if due:
            forms = {weight: form_of(memory) for weight, memory in due.items()}
            self.loop.batch.add(
                C.Checksums([*due.values()]), functools.partial(self._compare, forms)
            )

    def _compare(self, forms: dict[Weight, object], sums: C.Checksums) -> Iterator[LogEntry]:
        for (weight, form), checksum in zip(forms.items(), sums.results, strict=True):
            last_form, last = self._last.get(weight, (None, None))
            self._last[weight] = form, checksum
            if form == last_form and None not in (checksum, last) and checksum != last:
                self._changes[weight] += 1
                if self._changes[weight] == _LEAST_CHANGES:
                    yield Changed(weight.number)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        differentiated = {number for each in log.seen(Differentiated) for number in each.reached}
        for identity in log.identities(
            {n for each in log.seen(Differentiated) for n in each.asked}
        ):
            if (verdict := draft.verdict_on(identity)) and verdict.status == "unreachable":
                draft.add(identity, verdict.for_input_of_grad())
        for number in {each.weight for each in log.seen(Changed)} & log.weights.keys():
            weight = log.weights[number]
            verdict = draft.verdict_on(weight.record.identity)
            if verdict is None or verdict.status == "reachable" or weight.steps:
                continue
            if number in differentiated:
                draft.add(weight.record.identity, REACHED)
            elif verdict.cause in _EXCUSED:
                excused = dataclasses.replace(verdict, is_untrained=True)
                draft.add(weight.record.identity, excused.noting(updates.CHANGED_BY_HAND))
