"""Warn of a term of the loss that trains none of the weights that are stepped next."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradwalk._debug.causes.terms import TermFinder
from gradwalk._debug.checks.check import Check, Loop, Pass, Step
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.log.log import Role, Sighting, Warned
from gradwalk._debug.log.weight import Weight


class _Loss(NamedTuple):
    recording: Recording
    weights: list[Weight]  # its inputs
    is_tentative: bool


class IdleTerms(Check):
    """All steps between a pass and the next count, since a term may train another optimizer's."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._finder, self._step = TermFinder(), 0
        self._losses = collections.deque[_Loss](maxlen=8)
        self._applied: set[Weight] = set()

    def before_pass(self, running: Pass) -> None:
        self.loop.log.see(self._step, *self._settle())

    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        evidence, recording = running.evidence, running.recording
        if recording and self.loop.log.is_predicted:
            # Only a number can be a loss; the sums in any other output are part of the model.
            tensors = (x for x in evidence.outputs if isinstance(x, Tensor) and x.dim() <= 1)
            losses = [loss for loss in tensors if not loss.is_nested and loss.numel() == 1]
            recording = Recording(recording.recorder, losses, evidence.inputs) if losses else None
        elif recording:  # a pass that starts from edges only goes on where another has stopped
            has_loss = any(isinstance(output, Tensor) for output in evidence.outputs)
            recording = recording.about(evidence.inputs) if has_loss else None
        while not running.is_tentative and self._losses and self._losses[-1].is_tentative:
            self._losses.pop()
        if recording:
            self._losses.append(_Loss(recording, list(running.bound), running.is_tentative))
        yield from ()

    def after_step(self, step: Step) -> Iterator[Sighting]:
        self._step = step.number
        # A model that the pass has missed altogether may lie behind a term too.
        for index, loss in enumerate(list(self._losses)) if not self._applied else ():
            if not step.bound.keys() <= set(loss.weights) and not self.loop.log.is_predicted:
                bound = self.loop.roster.binding(set(loss.weights)) | step.bound
                recording = loss.recording.about([subject.value for subject in bound.values()])
                self._losses[index] = loss._replace(recording=recording, weights=list(bound))
        self._applied.update(step.bound)
        yield from ()

    def at_rest(self) -> Iterator[Sighting]:
        if self.loop.log.is_predicted and not self._step:  # with no optimizer, all count
            self._applied.update(
                w for x in self._losses for w in x.weights if w.role is not Role.INPUT
            )
        yield from self._settle()
        self._losses.clear()

    def _settle(self) -> Iterator[Sighting]:
        applied, self._applied = self._applied, set()
        while applied and self._losses:
            recording, weights, _ = self._losses.popleft()
            own = [index for index, weight in enumerate(weights) if weight in applied]
            yield from (Warned(v.stripped()) for v in self._finder.find(recording, own))
