"""Warn of a term of the loss that trains none of the weights that are stepped next."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradwalk._debug.causes.terms import TermFinder
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, LogEntries, Loop, OptimizerStep
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.log.log import LogEntry, Role, Warned
from gradwalk._debug.log.weight import Weight


class _Loss(NamedTuple):
    recording: Recording
    weights: list[Weight]  # its inputs
    is_tentative: bool
    first_step: int  # at which a graph of its kind was first seen, perhaps untraced


class IdleTerms(Check):
    """All steps between a pass and the next count, since a term may train another optimizer's."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._finder, self._step = TermFinder(), 0
        self._losses = collections.deque[_Loss](maxlen=8)
        self._applied: set[Weight] = set()
        self._graphs: set[int] = set()  # their signatures

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.look_ends.append(self._settle_all)

    def before_pass(self, running: BackwardPass) -> None:
        self._settle()

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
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
            observer, first = self.loop.observer, running.step
            if observer and observer.signature not in self._graphs:
                self._graphs.add(observer.signature)
                first = min(first, observer.first_step_of_graph)
            self._losses.append(_Loss(recording, list(running.bound), running.is_tentative, first))
        yield from ()

    def after_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        self._step = step.number
        # A model that the pass has missed altogether may lie behind a term too.
        for index, loss in enumerate(list(self._losses)) if not self._applied else ():
            if not step.bound.keys() <= set(loss.weights) and not self.loop.log.is_predicted:
                bound = self.loop.roster.binding(set(loss.weights)) | step.bound
                recording = loss.recording.about([subject.value for subject in bound.values()])
                self._losses[index] = loss._replace(recording=recording, weights=list(bound))
        self._applied.update(step.bound)
        yield from ()

    def at_end(self, has_died: bool) -> LogEntries:
        if self.loop.log.is_predicted and not self._step:  # with no optimizer, all count
            self._applied.update(
                w for x in self._losses for w in x.weights if w.role is not Role.INPUT
            )
        return self._settle_all()

    def _settle_all(self) -> LogEntries:
        self._settle()
        self._losses.clear()
        return ()

    def _settle(self) -> None:
        applied, self._applied = self._applied, set()
        while applied and self._losses:
            recording, weights, _, first_step = self._losses.popleft()
            own = [index for index, weight in enumerate(weights) if weight in applied]
            verdicts = self._finder.find(recording, own)
            self.loop.log.see(first_step, *(Warned(verdict.stripped()) for verdict in verdicts))
