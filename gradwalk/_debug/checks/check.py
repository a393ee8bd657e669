"""What a check is, and what its hooks are given."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.clock import Clock
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.finite import FiniteCheck
from gradwalk._debug.evidence.trace import Op, Recording
from gradwalk._debug.log.log import Log, LogEntry
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Bound, OptimizerHandle, Weight
from gradwalk._debug.torch_.batch import Batch
from gradwalk._debug.torch_.patches import BackwardCall, Patch
from gradwalk._walk.load import C

LogEntries: TypeAlias = Iterable[LogEntry]


@dataclasses.dataclass
class Events:
    """What few checks need to hear of. A check adds its function, and may take it out again."""

    #: Before every call of the engine, be it traced or not.
    each_call: set[Callable[[BackwardCall], None]] = dataclasses.field(default_factory=set)
    #: Before every step, be it judged or not.
    each_step: set[Callable[[OptimizerStep], LogEntries]] = dataclasses.field(default_factory=set)
    #: Before a traced call of the engine. What the function returns is called if that succeeds.
    traced_call: list[Callable[[BackwardCall], Callable[[], LogEntries] | None]] = (
        dataclasses.field(default_factory=list)
    )
    #: When the observer has found NaN or Inf that no trace has seen, with the pass if it is there.
    non_finite: list[Callable[[C.NonFiniteEvent | None, BackwardCall | None], None]] = (
        dataclasses.field(default_factory=list)
    )
    #: Before the log is judged, which may be often and in the middle of a run.
    log_is_read: list[Callable[[], LogEntries]] = dataclasses.field(default_factory=list)
    #: When the last of a few judged steps is over.
    look_ends: list[Callable[[], LogEntries]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Loop:
    """What lasts for a whole watch or audit. An audit has no observer, and hears of no events."""

    log: Log
    roster: Roster
    #: The trace, and what it was before it last started again. Empty while tracing is off.
    recorders: Callable[[], list[C.Recorder]]
    clock: Clock = dataclasses.field(default_factory=Clock)
    observer: C.Observer | None = None
    events: Events = dataclasses.field(default_factory=Events)
    #: It is read once for each judged pass. What a reader's `then` gives goes into the log.
    batch: Batch = dataclasses.field(default_factory=Batch)
    frozen: dict[Weight, Verdict] = dataclasses.field(default_factory=dict)
    last_pass: Recording | None = None  # while tracing is on
    step: int = 1  # the one that is under way

    @property
    def recorder(self) -> C.Recorder | None:
        """The trace as it is now."""
        return next(iter(self.recorders()), None)

    def read(self, step: int) -> None:
        self.log.see(step, *self.batch.read())

    def models_of(self, weights: Iterable[Weight]) -> list[nn.Module]:
        models = dict.fromkeys(weight.model for weight in weights if weight.model)
        return [module for model in models if (module := model.get()) is not None]


class Hooks(Protocol):
    """How a check listens to one of the patches in torch_/patches.py, for as long as a watch."""

    def listen(self, patch: Patch, listener: Callable[..., LogEntries | None]) -> None:
        """The listener hears only of what the loop's own threads do outside a backward pass."""

    def guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `action` as a hook: unseen, and with any fault caught."""


@dataclasses.dataclass
class BackwardPass:
    """One backward pass. It holds the graph, so keep neither it nor its `evidence`."""

    step: int  # the one that it leads up to
    bound: Bound  # the weights of each model that it reaches, in the order of evidence.subjects
    evidence: Evidence
    recording: Recording | None  # the trace up to its loss, which may be kept; None if untraced
    #: A call of autograd.grad counts only if a step follows it, with no backward() in between.
    is_tentative: bool = False
    asked: set[Weight] = dataclasses.field(default_factory=set)  # by such a call
    # These are set once it has run, and never for a pass that is only predicted.
    probe: C.EdgeProbe | None = None
    finite: FiniteCheck | None = None
    may_read_grads: bool = False
    grads: C.ValueChecks | None = None  # by position; only where the probe may not have seen all
    #: Only for a pass that is predicted: what it would be asked to compute.
    demand: C.Demand | None = None
    is_scanned: bool = True  # `ops_named` may take a pass over the tape, which is not always due

    def ops_named(self, *names: str) -> list[Op]:
        """Return the last op at each site, of those with these names that a gradient crosses."""
        recording = self.recording
        if not (recording and self.is_scanned and any(map(recording.recorder.has_run, names))):
            return []
        return recording.ops_named(*names)


@dataclasses.dataclass
class OptimizerStep:
    """One step of an optimizer."""

    number: int
    optimizer_handle: OptimizerHandle
    optimizer: Optimizer
    roster: Roster
    is_skipped: bool = False  # set by a check, if a loss scaler makes it do nothing

    @functools.cached_property
    def _held(self) -> tuple[Bound, dict[Weight, Tensor]]:
        return self.roster.stepped_by(self.optimizer_handle, self.optimizer)

    @property
    def bound(self) -> Bound:
        """The weights that it should move."""
        return self._held[0]

    @property
    def tensors(self) -> dict[Weight, Tensor]:
        """What the optimizer holds for each weight, unless that is a flat master."""
        return self._held[1]


class Check:
    """One kind of fault. Its hooks only observe, and `judge` sees only what they have returned.

    There is one instance for each watch or audit. The hooks of a pass and a step hear only of those
    that are judged in full. An audit is one pass that has not run, and a step that is not taken.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def begin(self, hooks: Hooks) -> None:
        """Subscribe to `loop.events` or to a patch. An audit does not call this."""

    def before_pass(self, running: BackwardPass) -> None:
        pass

    def after_pass(self, running: BackwardPass) -> LogEntries:
        return ()

    def before_step(self, step: OptimizerStep) -> LogEntries:
        return ()

    def after_step(self, step: OptimizerStep) -> LogEntries:
        """Not called for a step that a loss scaler has skipped."""
        return ()

    def checkup(self, step: OptimizerStep) -> LogEntries:
        """Called before steps 4, 6, 8, 12, 16, 24 and so on, unless they are judged in full."""
        return ()

    def at_end(self, has_died: bool) -> LogEntries:
        return ()

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Add to the report on one rank. This may run in another process."""

    @staticmethod
    def compare(logs: Mapping[int, Log]) -> Mapping[int, LogEntries]:
        """Return what the logs of several ranks show together, to be added to each one."""
        return {}
