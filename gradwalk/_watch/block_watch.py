"""The watch on one test or one cell, in a process that runs many."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from gradwalk._causes.findings import Ignore
from gradwalk._evidence.arguments import Endpoint
from gradwalk._evidence.faults import Fault
from gradwalk._evidence.subjects import parameters_of
from gradwalk._extension.load import C
from gradwalk._report.content import NOTHING_AUDITED, Content
from gradwalk._torch.modules import is_initialised
from gradwalk._torch.patches import BackwardCall
from gradwalk._trace import RollingTrace
from gradwalk._watch.bystanders import Bystanders
from gradwalk._watch.hosts import OwnVariables
from gradwalk._watch.passes import Pass
from gradwalk._watch.program import KnownOptimizer
from gradwalk._watch.program_watch import ProgramWatch

_LOST_MODEL = (
    "The loss reaches a model that no longer existed at backward(), as in `Model()(x).backward()`, "
    "so that model was not audited. Keep it in a variable."
)


class Outcome(NamedTuple):
    content: Content
    crash: Content | None
    has_trained: bool  # some backward pass ran to its end
    has_fault: bool  # of gradwalk's own


class BlockWatch(ProgramWatch):
    """Begin it with `__enter__`, and end it with `finish`.

    Unless it `shares_trace`, calls such as `explain` inside the block do not find its trace, and
    so answer as they would unwatched.
    """

    def __init__(self, steps: int | None, ignore: Iterable[str], shares_trace: bool) -> None:
        super().__init__(steps, Ignore(ignore))
        self._program.has_bystanders = True
        self._bystanders, self._shares_trace = Bystanders(self._program), shares_trace
        self._modules_at_search = 0
        self._has_lost_model = False

    @property
    def has_trained(self) -> bool:
        return self._history.passes > 0

    @property
    def crash(self) -> Content | None:
        return self._crash

    def finish(self, error: BaseException | None, excuses_caught: bool = False) -> Outcome:
        """Removes every patch. With `excuses_caught`, an error that was caught is no finding."""
        try:
            self._guarded(self._mark_bystanders)()
            self._guarded(self._conclude)(error, error is not None)
        finally:
            self.__exit__()
        if excuses_caught and error is None:
            self._after_success()
        try:
            content = self.report._content
        except Exception as fault:  # it would end a whole run of pytest, or hide a cell's error
            self._note_fault(fault)
            content = Content((), "parameter", missing=(self._history.fault,))
        if self._has_lost_model and self.has_trained:
            others = (sentence for sentence in content.missing if sentence != NOTHING_AUDITED)
            content = dataclasses.replace(content, missing=(*others, _LOST_MODEL))
        return Outcome(content, self._crash, self.has_trained, bool(self._history.fault))

    def _follow_this_thread(self) -> RollingTrace:
        trace = super()._follow_this_thread()
        if not self._shares_trace:
            trace._thread = 0  # by which the trace of a thread is looked up
        return trace

    def _begin_pass(self, call: BackwardCall) -> Pass | None:
        # With no optimizer to announce it, a new model shows only by having run.
        if self._recorder and not self._history.most_steps:
            self._program.needs_search |= len(self._recorder.modules()) != self._modules_at_search
        running = super()._begin_pass(call)
        if self._recorder and any(known.is_bystander for known in self._program.models):
            self._bystanders.note_run(_alive(self._recorder.modules()))
        return running

    def _search(
        self, stack: list[FrameType], recorder: C.Recorder, outputs: list[Endpoint]
    ) -> None:
        """The forward pass may have run earlier, so a model that the loss reaches counts as run."""
        variables, ran = OwnVariables(stack), recorder.modules()
        self._modules_at_search = len(ran)
        leaves = {id(leaf): leaf for leaf in C.GraphQuery(outputs).leaves()}
        for module in filter(is_initialised, variables.of_type(nn.Module)):
            if any(id(subject.value) in leaves for subject in parameters_of(module)):
                ran.append(weakref.ref(module))
        self._program.search(variables, ran)
        self._bystanders.note_run(_alive(ran))
        if len(_alive(ran)) < len(ran):
            known = {id(member.subject.value) for member in self._program.members()}
            others = leaves.keys() - known - self._program.other_labels.keys()
            self._has_lost_model |= any(isinstance(leaves[key], nn.Parameter) for key in others)

    def _mark_bystanders(self) -> None:
        self._bystanders.mark(self._history.parameters.values())

    def _rest_if_done(self) -> None:
        self._mark_bystanders()
        super()._rest_if_done()

    def _wake_if_new(self, optimizer: Optimizer, known: KnownOptimizer) -> None:
        self._mark_bystanders()
        super()._wake_if_new(optimizer, known)

    def _diagnose(self, call: BackwardCall, error: BaseException, foreseen: list[Fault]) -> None:
        self._mark_bystanders()
        super()._diagnose(call, error, foreseen)


def _alive(modules: Iterable[weakref.ref[nn.Module]]) -> list[nn.Module]:
    return [module for ref in modules if (module := ref()) is not None]
