"""What happened to one parameter over several backward passes and optimizer steps."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from gradwalk._diagnosis.causes import reached
from gradwalk._diagnosis.subjects import Subject
from gradwalk._diagnosis.verdict import REACHED, Verdict
from gradwalk._diagnosis.verify import has_values
from gradwalk._report.finding import Cause
from gradwalk._torch.modules import lacks_values

#: How little each cause tells; a cut, which tells most, counts as 0.
_VAGUENESS = {Cause.DEAD_END: 1, Cause.UNUSED: 2, Cause.UNDETERMINED: 3}


@dataclasses.dataclass
class Record:
    subject: Subject
    is_stray: bool
    since: int  # the passes before it was met
    latest: Verdict | None = None  # in the last backward pass
    miss: Verdict | None = None  # the most telling failure, up to its optimizer's first step
    reached: bool = False  # since that optimizer's last step
    ever_reached: bool = False
    left_out: bool = False  # by the `inputs` of some pass
    had_grad: bool = False  # .grad was not None at some step
    had_values: bool = False  # ... nor all zeros
    others_had_values: bool = False  # ... or that of some tensor in the same optimizer was not
    cut_at_step: Verdict | None = None  # in the last pass before a step
    steps: int = 0
    steps_reached: int = 0
    counted_at: int = 0  # the pass after which its last step was counted

    @property
    def is_master(self) -> bool:
        """Never in the model or its graph, yet stepped, with gradients that are set by hand."""
        is_outside = self.is_stray and not self.since and not self.ever_reached
        return is_outside and self.steps_reached > 0

    def add(self, verdict: Verdict) -> None:
        self.latest = verdict
        if verdict.is_sound:
            self.reached = self.ever_reached = True
            return
        old, new = (
            _VAGUENESS.get(v.cause, 0) if v and v.cause else 9 for v in (self.miss, verdict)
        )
        # On a tie, the pass just before its own step is the one that was meant to train it.
        if new < old or (new == old and not self.steps):
            self.miss = verdict

    def when_reached(self) -> Verdict:
        is_whole = self.subject.held is self.subject.value  # a rank's share of it may be empty
        if is_whole and self.steps_reached and not self.had_values:
            if self.cut_at_step:  # what another optimizer's pass had left there was cleared
                return self.cut_at_step
            if not (self.had_grad and self.others_had_values):
                return reached.cleared_before_step()
        if self.miss and 0 < self.steps_reached < self.steps:
            return REACHED.noting(reached.only_sometimes(self.steps_reached, self.steps, self.miss))
        return REACHED

    def look_at_grad(self, held: Tensor | None) -> None:
        """None stands for a gradient that cannot be seen, which gets the benefit of the doubt."""
        if held is None or lacks_values(held):
            self.had_grad = self.had_values = True
        elif held.grad is not None and not self.had_values:
            self.had_grad, self.had_values = True, has_values(held.grad)

    def add_step(self, held: Tensor, passes: int) -> None:
        if self.counted_at == passes:
            return  # a wrapper's step, or no new pass
        self.counted_at = passes
        self.steps += 1
        self.steps_reached += self.reached or (not self.ever_reached and self._has_grad(held))
        self.reached = False
        if self.latest and self.latest.cause not in (None, Cause.FROZEN, *_VAGUENESS):
            self.cut_at_step = self.latest

    def _has_grad(self, held: Tensor) -> bool:
        """As when set by hand, or by another rank. A flat parameter's is not the subject's own."""
        is_own = held.numel() == self.subject.values
        return is_own and not lacks_values(held) and held.grad is not None and has_values(held.grad)
