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
    """The norm of all of one optimizer's gradients has risen, and has stayed high."""

    weight: int  # the first weight of that optimizer
    step: int  # at which the norm began to rise
    usual: float
    last: float
    first_to_rise: frozenset[int]  # the weights whose own norms rose first


class Exploding(Check):
    """Reports the explosions that the native observer has counted.

    The observer keeps the usual size of each norm; see csrc/observe/timeline.h.
    """

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.log_is_read.append(self._find)

    def _find(self) -> Iterator[LogEntry]:
        """Replace the log's Exploded entries with what the observer shows now.

        The entries of weights that are no longer observed are kept.
        """
        earlier = self.loop.log.entries.pop(Exploded, {})
        weights = self.loop.roster.observed()
        numbers = {weight.number for weight in weights}
        yield from (each for each in earlier if each.weight not in numbers)
        for weight in weights:
            timeline = weight.master_timeline or weight.timeline
            if not timeline:
                continue
            steps_exploding = timeline.streaks().get(Condition.EXPLODING, [0])[0]
            if steps_exploding < _LEAST_STEPS:
                continue
            rises = {
                each.number: each.timeline.own.risen_step
                for each in weights
                if each.optimizer_handle is weight.optimizer_handle and each.timeline
            }
            first = min(filter(None, rises.values()), default=None)
            leaders = frozenset(number for number, step in rises.items() if step == first)
            total = timeline.total
            yield Exploded(weight.number, total.risen_step, total.usual, total.last, leaders)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Warn of the first explosion.

        If the report has a NaN or a zero gradient, the explosion is only how that came about, so it
        becomes a note on those findings.
        """
        first = min(log.seen(Exploded), key=lambda each: each.step, default=None)
        if first is None:
            return
        story = f"From step {first.step:,} on, the gradient's norm had been exploding."
        if not draft.note_on_causes((Cause.NON_FINITE, Cause.ZERO_GRADIENT), story):
            names = draft.summary(log.identities(first.first_to_rise))
            verdict = suspicious.exploded(first.usual, first.last, names)
            draft.warnings.append(dataclasses.replace(verdict, step=first.step))
