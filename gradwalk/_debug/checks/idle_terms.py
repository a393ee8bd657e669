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
    """The trace of a loss that waits for the steps which follow its pass."""

    recording: Recording
    weights: list[Weight]  # the weight behind each input of the recording
    is_tentative: bool
    first_step: int  # at which a graph of its kind was first seen, perhaps untraced


class IdleTerms(Check):
    """Searches each loss for terms that train nothing, once the steps after its pass are known.

    All steps between one pass and the next count, since a term may train the weights of another
    optimizer.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._finder, self._step = TermFinder(), 0
        self._losses = collections.deque[_Loss](maxlen=8)
        self._applied: set[Weight] = set()  # the weights stepped since the last pass
        self._graphs: set[int] = set()  # the signatures of the graphs seen so far

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.look_ends.append(self._settle_all)

    def before_pass(self, running: BackwardPass) -> None:
        self._settle()

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Keep the trace of this pass's loss until it is known which weights are stepped."""
        evidence, recording = running.evidence, running.recording
        if recording and self.loop.log.is_predicted:
            # Only a number can be a loss; the sums in any other output are part of the model.
            tensors = (x for x in evidence.outputs if isinstance(x, Tensor) and x.dim() <= 1)
            losses = [loss for loss in tensors if not loss.is_nested and loss.numel() == 1]
            recording = Recording(recording.recorder, losses, evidence.inputs) if losses else None
        elif recording:
            # A pass that starts from edges has no loss. It only goes on where another has stopped.
            has_loss = any(isinstance(output, Tensor) for output in evidence.outputs)
            recording = recording.about(evidence.inputs) if has_loss else None
        # A call of autograd.grad does not count if a backward() follows it before any step.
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
        """Record which weights were stepped, and add them to the inputs of each waiting loss."""
        self._step = step.number
        # A model that the pass has missed altogether may lie behind a term too.
        if not self._applied:
            for index, loss in enumerate(list(self._losses)):
                has_all_stepped = step.bound.keys() <= set(loss.weights)
                if has_all_stepped or self.loop.log.is_predicted:
                    continue
                bound = self.loop.roster.binding(set(loss.weights)) | step.bound
                recording = loss.recording.about([subject.value for subject in bound.values()])
                self._losses[index] = loss._replace(recording=recording, weights=list(bound))
        self._applied.update(step.bound)
        yield from ()

    def at_end(self, has_died: bool) -> LogEntries:
        """Search the losses that still wait. In an audit with no optimizer, all weights count."""
        if self.loop.log.is_predicted and not self._step:
            for loss in self._losses:
                self._applied.update(w for w in loss.weights if w.role is not Role.INPUT)
        return self._settle_all()

    def _settle_all(self) -> LogEntries:
        """Search the waiting losses that a step has followed, and drop the rest."""
        self._settle()
        self._losses.clear()
        return ()

    def _settle(self) -> None:
        """Warn of idle terms in the waiting losses, if any weight has been stepped since."""
        applied, self._applied = self._applied, set()
        while applied and self._losses:
            recording, weights, _, first_step = self._losses.popleft()
            own = [index for index, weight in enumerate(weights) if weight in applied]
            verdicts = self._finder.find(recording, own)
            self.loop.log.see(first_step, *(Warned(verdict.stripped()) for verdict in verdicts))
