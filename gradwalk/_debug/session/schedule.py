"""When a watch has seen enough, and when there is something new to see."""

import collections

from torch.optim import Optimizer

from gradwalk._debug.evidence import optimizers
from gradwalk._debug.log.log import Extras, Log, Outcome, Role, StepRecord, WeightLog
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Holder
from gradwalk._debug.report.finding import Cause

#: The watch rests after this many backward passes, whether or not all have had their steps.
_MAX_PASSES = 1024
#: ... or once one optimizer has taken this many times its steps while another has not.
_PATIENCE = 10
#: How often it wakes for new weights. A loop may make some for every sample, as an attack does.
MAX_WAKES = 100


class Schedule:
    """The first `steps` steps of each weight, or with None all of them; and what to add."""

    def __init__(self, steps: int | None, all_cuts: bool = False, verify: bool = False) -> None:
        self.steps, self.extras, self.wakes = steps, Extras(all_cuts, verify), 0
        self.passes_at_wake = 0
        self._watched = collections.Counter[Holder]()  # steps since the watch last woke
        self._awaited: dict[Holder, None] = {}
        self._reason: Holder | None = None  # its step woke the watch
        #: For each optimizer that needs no more watching, how many of its tensors were frozen.
        self._judged: dict[Holder, int] = {}

    def wake(self, log: Log, reason: Holder | None) -> None:
        self.passes_at_wake, self._reason = log.passes, reason
        self._watched.clear()
        self._awaited.clear()

    def expect(self, holder: Holder) -> None:
        if holder not in self._watched and holder not in self._judged:
            self._awaited[holder] = None

    def add_step(self, log: Log, holder: Holder, optimizer: Optimizer, record: StepRecord) -> None:
        self._watched[holder] += 1
        log.steps = max(log.steps, self._watched[holder])
        if self.steps is None:
            if len(self._watched) > _MAX_PASSES:
                self._watched = collections.Counter({holder: self._watched[holder]})
            self._awaited.clear()
            return
        self._judged[holder] = optimizers.count_frozen(optimizer)
        weights = [(log.weights[number], outcome) for number, outcome in record.outcomes.items()]
        is_short = not weights and self._watched[holder] < self.steps
        if is_short or any(
            o.awaits_factor or self._counted(w, o.phase) < self.steps for w, o in weights
        ):
            self._awaited[holder] = None
        else:
            self._awaited.pop(holder, None)

    def _counted(self, weight: WeightLog, phase: int) -> int:
        """The training of a weight begins only when it is unfrozen."""
        return sum(
            span.times
            for outcome, span in weight.outcomes.items()
            if outcome.phase == phase
            and not (weight.record.is_trainable and outcome.arrival.verdict.cause is Cause.FROZEN)
        )

    def is_done(self, log: Log, holder: Holder | None) -> bool:
        """After a step of `holder`, or with None after a pass."""
        if self.steps is None:
            return False
        if holder is None:
            return log.passes - max(self.passes_at_wake, log.stepped_after) >= _MAX_PASSES
        if log.passes - self.passes_at_wake >= _MAX_PASSES:
            return True
        is_patient = self._reason in self._awaited and self._reason and self._reason.get()
        if not is_patient and self._watched[holder] >= self.steps * _PATIENCE:
            return True
        while self._awaited and next(iter(self._awaited)).get() is None:
            del self._awaited[next(iter(self._awaited))]
        return not self._awaited

    def excuse(self, holder: Holder) -> None:
        """Another optimizer has taken over from it."""
        self._awaited.pop(holder, None)

    def has_news(
        self, log: Log, roster: Roster, holder: Holder, optimizer: Optimizer, has_new_group: bool
    ) -> bool:
        """Whether it holds a trainable tensor that no watched step has judged."""
        frozen = self._judged.get(holder)
        if (
            not has_new_group
            and frozen is not None
            and (not frozen or frozen == optimizers.count_frozen(optimizer))
        ):
            return False
        self._judged = {each: count for each, count in self._judged.items() if each.get()}
        self._judged[holder] = optimizers.count_frozen(optimizer)
        weights = [roster.weight_of(t) for t in optimizers.held_by(optimizer) if t.requires_grad]
        if log.is_model_given and not any(w and w.role is Role.PARAMETER for w in weights):
            return False
        logs = [weight and log.weights[weight.number] for weight in weights]
        is_news = not holder.behind_masters and not all(
            w and any(map(_was_trainable, w.outcomes)) for w in logs
        )
        if is_news:
            del self._judged[holder]
        return is_news


def _was_trainable(outcome: Outcome) -> bool:
    return outcome.arrival.verdict.cause is not Cause.FROZEN
