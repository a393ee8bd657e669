"""Warn of a gradient whose norm has risen by orders of magnitude, and has not come back."""

import dataclasses
from collections.abc import Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import suspicious
from gradwalk._debug.checks.check import Check, Hooks
from gradwalk._debug.log.log import Condition, Log, LogEntry
from gradwalk._debug.report.finding import Cause

#: A spike that is over within this many steps is no explosion.
_LEAST_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Exploded(LogEntry):
    weight: int  # the first of its optimizer's
    step: int  # at which the norm began to rise
    usual: float
    last: float
    first_to_rise: frozenset[int]


class Exploding(Check):
    """The observer keeps the usual size of each norm; see Level in csrc/observe/timeline.h."""

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.log_is_read.append(self._find)

    def _find(self) -> Iterator[LogEntry]:
        earlier = self.loop.log.entries.pop(Exploded, {})
        weights = self.loop.roster.observed()
        numbers = {weight.number for weight in weights}
        yield from (each for each in earlier if each.weight not in numbers)
        for weight in weights:
            timeline = weight.master_timeline or weight.timeline
            if not timeline or timeline.streaks().get(Condition.EXPLODING, [0])[0] < _LEAST_STEPS:
                continue
            own = (
                each
                for each in weights
                if each.optimizer_handle is weight.optimizer_handle and each.timeline
            )
            rises = {each.number: each.timeline.own.risen_step for each in own if each.timeline}
            first = min(filter(None, rises.values()), default=None)
            leaders = frozenset(number for number, step in rises.items() if step == first)
            total = timeline.total
            yield Exploded(weight.number, total.risen_step, total.usual, total.last, leaders)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """An explosion that ends in a NaN or a dead layer is only the story of that."""
        first = min(log.seen(Exploded), key=lambda each: each.step, default=None)
        if first is None:
            return
        story = f"From step {first.step:,} on, the gradient's norm had been exploding."
        if not draft.note_on_causes((Cause.NON_FINITE, Cause.ZERO_GRADIENT), story):
            names = draft.summary(log.identities(first.first_to_rise))
            verdict = suspicious.exploded(first.usual, first.last, names)
            draft.warnings.append(dataclasses.replace(verdict, step=first.step))
