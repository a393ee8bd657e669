"""What a check is, and what its hooks are given."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.evidence.finite import FiniteCheck
from gradwalk._debug.evidence.trace import Op, Recording
from gradwalk._debug.log.log import Log, Sighting
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Bound, Holder, Weight
from gradwalk._debug.torch_.batch import Batch
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.load import C


@dataclasses.dataclass
class Loop:
    """What lasts for a whole watch or audit."""

    log: Log
    roster: Roster
    #: The trace, and what it was before it last started again. Empty while the watch rests.
    recorders: Callable[[], list[C.Recorder]]
    #: It is read once for each pass. What a reader's `then` gives goes into the log.
    batch: Batch = dataclasses.field(default_factory=Batch)
    with_values: set[Weight] = dataclasses.field(default_factory=set)  # in .grad, at some step
    frozen: dict[Weight, Verdict] = dataclasses.field(default_factory=dict)
    last_pass: Recording | None = None  # until the watch rests
    each_step: set[Check] = dataclasses.field(default_factory=set)

    @property
    def recorder(self) -> C.Recorder | None:
        """The trace as it is now."""
        return next(iter(self.recorders()), None)

    def read(self, step: int) -> None:
        self.log.see(step, *self.batch.read())

    def models_of(self, weights: Iterable[Weight]) -> list[nn.Module]:
        models = dict.fromkeys(weight.model for weight in weights if weight.model)
        return [module for model in models if (module := model.get()) is not None]


@dataclasses.dataclass
class Pass:
    """One backward pass. It holds the graph, so keep neither it nor its `evidence`."""

    step: int  # the one that it leads up to
    bound: Bound  # the weights of each model that it reaches, in the order of evidence.subjects
    evidence: Evidence
    recording: Recording | None  # the trace up to its loss, which may be kept; None if untraced
    #: A call of autograd.grad counts only if a step follows it, with no backward() in between.
    is_tentative: bool = False
    # These are set once it has run, and never for a pass that is only predicted.
    probe: C.EdgeProbe | None = None
    finite: FiniteCheck | None = None
    may_read_grads: bool = False
    grads: C.ValueChecks | None = None  # by position; only where the probe may not have seen all
    #: Only for a pass that is predicted: what it would be asked to compute.
    demand: C.Demand | None = None
    nth: int = 1  # of the passes since the last step

    def ops_named(self, *names: str) -> list[Op]:
        """As Recording's. That costs a pass over the tape, so in a long run it is mostly empty."""
        recording, is_due = self.recording, self.nth <= 8 or is_later_look(self.nth)
        if not (recording and is_due and is_later_look(self.step)):
            return []
        return recording.ops_named(*names) if any(map(recording.recorder.has_run, names)) else []


@dataclasses.dataclass
class Step:
    """One step of an optimizer."""

    number: int
    holder: Holder
    optimizer: Optimizer
    bound: Bound  # the weights that it should move
    tensors: dict[Weight, Tensor]  # what it holds for each, unless that is a flat master
    is_skipped: bool = False  # set by a check, if a loss scaler makes it do nothing


class Check:
    """One kind of fault. Its hooks only observe, and `judge` sees only what they have returned.

    There is one instance for each watch or audit. An audit is one pass that has not run, followed
    by a step that is not taken, and calls only `after_pass`, the hooks of the step and `at_rest`.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def begin(self, hooks: contextlib.ExitStack) -> None:
        """For a watch. What is entered into `hooks` is undone when that is over."""

    # While the watch is awake. The hooks of a pass and of a step miss those that are routine.

    def around_call(self, call: BackwardCall) -> Callable[[], Iterable[Sighting]] | None:
        """For any call of the engine, be it no pass. What it returns is called if that succeeds."""
        return None

    def before_function(self, function: Any, arguments: tuple[Any, ...]) -> Iterable[Sighting]:
        """Before the `apply` of an autograd.Function, and only in a watch that verifies."""
        return ()

    def on_empty_grad(self, tensor: Tensor) -> Iterable[Sighting]:
        """The program has read the .grad of a tensor that is no Parameter, and found None."""
        return ()

    def before_pass(self, running: Pass) -> None:
        pass

    def after_pass(self, running: Pass) -> Iterable[Sighting]:
        return ()

    def before_step(self, step: Step) -> Iterable[Sighting]:
        return ()

    def after_step(self, step: Step) -> Iterable[Sighting]:
        """Not for one that was skipped."""
        return ()

    def is_busy(self) -> bool:
        """Whether it must hear of the next pass and step, even if they are as earlier ones."""
        return False

    def at_rest(self) -> Iterable[Sighting]:
        """The trace is about to close."""
        return ()

    # While it rests. These must be cheap.

    def later_pass(self, outputs: list[Endpoint]) -> Iterable[Sighting]:
        """Before the passes that follow steps 3, 4, 6, 8, 12, 16, 24 and so on."""
        return ()

    def later_step(self, holder: Holder, optimizer: Optimizer) -> Iterable[Sighting]:
        """Before each step that follows such a pass."""
        return ()

    # At any time.

    def at_each_step(self, holder: Holder, optimizer: Optimizer) -> None:
        """Before it, and only while the check has put itself into `loop.each_step`."""

    def at_each_call(self, call: BackwardCall) -> None:
        """The same, for the engine."""

    def in_long_forward(self, recorder: C.Recorder) -> None:
        """Between two ops, when many nodes have been made since the last pass or step."""

    def after_error(
        self, error: BaseException, call: BackwardCall, foreseen: list[Fault]
    ) -> Iterable[Sighting]:
        """The engine has raised. The log forgets what this returns once another call succeeds."""
        return ()

    def at_end(self, has_died: bool) -> Iterable[Sighting]:
        return ()

    # Afterwards, and perhaps in another process.

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Add to the report on one rank. The log has only the weights to show, by their names."""

    @staticmethod
    def compare(logs: Mapping[int, Log]) -> Mapping[int, Iterable[Sighting]]:
        """For several ranks: what they show together, to be added to each one's log."""
        return {}


def is_later_look(step: int) -> bool:
    """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on: few enough to cost nothing in a long run."""
    return step > 0 and step // (step & -step) <= 3
