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

#: A weight must change this often, since a single change may be the loading of a checkpoint.
_LEAST_CHANGES = 2
#: The causes that a change excuses. A weight that is detached, or cut in a similar way, has a fault
#: even if noise or decay moves it.
_EXCUSED = (*IDLE, Cause.REPLACED, Cause.NO_GRAD, Cause.UNDETERMINED)


@dataclasses.dataclass(frozen=True)
class Changed(LogEntry):
    """A weight's values have changed repeatedly, though no optimizer steps it."""

    weight: int


@dataclasses.dataclass(frozen=True)
class Differentiated(LogEntry):
    """A call of autograd.grad was asked about these weights, and reached some of them."""

    asked: frozenset[int]
    reached: frozenset[int]


class ChangedByHand(Check):
    """Compares checksums of the trainable weights that are neither reached nor stepped."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._last: dict[Weight, tuple[object, int | None]] = {}  # the form and the checksum
        self._changes = collections.Counter[Weight]()

    def after_pass(self, running: BackwardPass) -> LogEntries:
        """Log which weights autograd.grad was asked about, and take checksums if they are due."""
        if running.asked:
            pairs = zip(running.bound, running.evidence.facts, strict=True)
            reached = {weight for weight, facts in pairs if facts.live} & running.asked
            asked_numbers = frozenset(weight.number for weight in running.asked)
            reached_numbers = frozenset(weight.number for weight in reached)
            self.loop.log.see(running.step, Differentiated(asked_numbers, reached_numbers))
        if self.loop.log.passes and self.loop.clock.is_due("changed by hand"):
            self._take_checksums()
        return ()

    def checkup(self, step: OptimizerStep) -> LogEntries:
        """Take checksums again if the step's number is a power of two."""
        if self._last and step.number.bit_count() == 1:
            self._take_checksums()
        return ()

    def at_end(self, has_died: bool) -> LogEntries:
        if self._last and not has_died:
            self._take_checksums()
        return ()

    def _take_checksums(self) -> None:
        """Queue a checksum of each weight that may be changed by hand, until it is seen to be."""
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
        """Compare each checksum with the last, and log a weight that has changed often enough."""
        for (weight, form), checksum in zip(forms.items(), sums.results, strict=True):
            last_form, last = self._last.get(weight, (None, None))
            self._last[weight] = form, checksum
            if form == last_form and None not in (checksum, last) and checksum != last:
                self._changes[weight] += 1
                if self._changes[weight] == _LEAST_CHANGES:
                    yield Changed(weight.number)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Revise the verdicts on weights that autograd.grad was asked about, or that changed."""
        differentiated = {number for each in log.seen(Differentiated) for number in each.reached}
        asked = {number for each in log.seen(Differentiated) for number in each.asked}
        for identity in log.identities(asked):
            verdict = draft.verdict_on(identity)
            if verdict and verdict.status == "unreachable":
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
