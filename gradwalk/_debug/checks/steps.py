"""Warn of a step that applies the last step's gradient again, or is taken at a negative rate."""

import dataclasses

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import updates
from gradwalk._debug.checks.check import Check, LogEntries, Loop, OptimizerStep
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Condition, Log, LogEntry, Warned


@dataclasses.dataclass(frozen=True)
class Stale(LogEntry):
    """The step at this site found in .grad what the step before it had already applied."""

    weights: frozenset[int]
    site: Site


class BadSteps(Check):
    """Reports stale gradients and negative learning rates.

    The native observer finds both faults. The first judged step after that gives the line.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._known: set[tuple[int, Condition]] = set()

    def after_step(self, step: OptimizerStep) -> LogEntries:
        """Log each fault once for each weight, with the line that called this step."""
        log, streaks = self.loop.log, {weight.number: weight.streaks() for weight in step.bound}
        for condition in (Condition.STALE, Condition.NEGATIVE_RATE):
            first_steps = {
                number: own[condition].first_step
                for number, own in streaks.items()
                if condition in own and (number, condition) not in self._known
            }
            if not first_steps:
                continue
            self._known.update((number, condition) for number in first_steps)
            first, site = min(first_steps.values()), Site.of_caller()
            if condition is Condition.STALE:
                log.see(first, Stale(frozenset(first_steps), site))
            else:
                log.see(first, Warned(updates.rate_is_negative(site)))
        return ()

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Warn of the weights whose gradient was stale more than once."""
        for stale, span in log.seen(Stale).items():
            # A gradient that is carried over just once may have been changed through .data.
            numbers = stale.weights & log.weights.keys()
            repeated = (n for n in numbers if log.weights[n].streak(Condition.STALE).times > 1)
            if names := draft.summary(log.identities(repeated)):
                verdict = updates.stale(names, stale.site)
                draft.warnings.append(dataclasses.replace(verdict, step=span.first))
