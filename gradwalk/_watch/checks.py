"""What is wrong with a loop besides a missing gradient: errors, NaN, idle terms and leaks."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import optimizers
from gradwalk._evidence.faults import Fault
from gradwalk._extension.load import C
from gradwalk._torch import flags
from gradwalk._torch.patches import BackwardCall, in_backward
from gradwalk._trace import RollingTrace
from gradwalk._watch import errors
from gradwalk._watch.finiteness import Finiteness, PassCheck
from gradwalk._watch.kept_graphs import KeptGraphs
from gradwalk._watch.loss_terms import LossTerms
from gradwalk._watch.parameter_history import ParameterHistory
from gradwalk._watch.passes import Pass
from gradwalk._watch.program import Program


class Checks:
    """Hands each event of the loop to the checks that need it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._finiteness, self._terms, self._kept = Finiteness(), LossTerms(), KeptGraphs()
        self._trace: RollingTrace | None = None
        self._stepping: list[Optimizer] = []  # one may call another
        self._skipped: Optimizer | None = None
        #: Why the last pass raised, if it did.
        self.raised: list[Verdict] = []
        #: The trace as it was before it last started again.
        self.earlier_recorder: C.Recorder | None = None

    def failures(self, has_ended: bool) -> list[Verdict]:
        return [*self.raised, *self._finiteness.verdicts(has_ended)]

    def warnings(self) -> list[Verdict]:
        return [*self._terms.warnings, *self._kept.warnings]

    def attach(self, trace: RollingTrace | None) -> None:
        """None when the watch goes to rest."""
        self._trace, self.earlier_recorder, self._stepping = trace, None, []
        if trace is None:
            self._terms.finish()
        self._set_checking(is_updating=False)

    def _set_checking(self, is_updating: bool) -> None:
        if self._trace and self._finiteness.is_settled:
            self._trace.set_checking(C.Checking.NOTHING)
        elif self._trace:
            checking = C.Checking.EXCEPT_UPDATES if is_updating else C.Checking.EVERYTHING
            self._trace.set_checking(checking)

    @property
    def _recorders(self) -> list[C.Recorder]:
        return [
            *filter(None, (self._trace.recorder if self._trace else None, self.earlier_recorder))
        ]

    def foresee(self, call: BackwardCall) -> list[Fault]:
        return errors.foresee(call, self._recorders, self._program)

    def add_error(self, error: BaseException, call: BackwardCall, foreseen: list[Fault]) -> None:
        self.raised = errors.diagnose(error, call, foreseen, self._recorders, self._program)

    def begin_pass(self, running: Pass, has_run: bool) -> None:
        self._terms.add_pass(running.evidence, running.is_due)
        if not self._finiteness.is_settled:
            running.finite = PassCheck(running.evidence, has_run)

    def end_pass(self, running: Pass, passes: int) -> None:
        if running.finite:
            self._finiteness.add_pass(running.finite, self._program)
        self._set_checking(is_updating=bool(self._stepping))
        if not self._program.known_optimizers():  # the program may update its weights by hand
            held = [s.held for s in running.evidence.subjects if isinstance(s.held, Tensor)]
            self._add_update(None, held, passes, passes, passes)

    def begin_step(self, optimizer: Optimizer, has_closure: bool) -> bool:
        """Returns whether it will change the weights."""
        if self._finiteness.is_skipped(optimizer):
            self._skipped = optimizer
            return False
        self._stepping.append(optimizer)
        self._set_checking(is_updating=not has_closure)
        # torch's own optimizers only write their parameters, and the trace is told of that.
        if (
            self._trace
            and not has_closure
            and optimizers.is_torchs(optimizer)
            and not in_backward()
        ):
            self._trace.leave_thread()
        return True

    def end_step(self, optimizer: Optimizer) -> bool:
        """Returns whether it was skipped."""
        skipped, self._skipped = self._skipped, None
        self._stepping = [each for each in self._stepping if each is not optimizer]
        self._set_checking(is_updating=False)
        if self._trace:
            self._trace.return_to_thread()
        return skipped is optimizer

    def add_step(
        self, optimizer: Optimizer, stepped: Sequence[ParameterHistory], passes: int
    ) -> None:
        if stepped:
            first, tensors = stepped[0], list(optimizers.held_by(optimizer))
            self._add_update(first, tensors, first.next_step - 1, first.watched_steps, passes)

    def _add_update(
        self, key: object, tensors: list[Tensor], step: int, watched: int, passes: int
    ) -> None:
        self._terms.add_step(tensors, step)
        recorder = self._trace.recorder if self._trace else None
        self._kept.add_step(key, tensors, watched, passes, self._program.live_models(), recorder)

    def finish(self, has_died: bool) -> None:
        """Call when the loop is over, before the watch rests."""
        if self._trace and not self.raised:
            batch = flags.Batch()
            batch.add_checks(self._trace.recorder.checks())
            batch.read()
            self._finiteness.look_for_dropped_loss(self._trace.recorder, self._program, has_died)
        self._finiteness.look_at_weights(self._program.live_models(), self._trace is not None)
