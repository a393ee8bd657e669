"""Define the base class of the checks, and the objects that their hooks are given."""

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
    """Events that few checks need. A check adds its listener, and may remove it again."""

    #: Called before every backward() and autograd.grad(), whether it is traced or not.
    each_call: set[Callable[[BackwardCall], None]] = dataclasses.field(default_factory=set)
    #: Called before every optimizer step, whether it is judged or not.
    each_step: set[Callable[[OptimizerStep], LogEntries]] = dataclasses.field(default_factory=set)
    #: Called before a traced call of the engine. A listener may return a function, which is called
    #: if the engine succeeds.
    traced_call: list[Callable[[BackwardCall], Callable[[], LogEntries] | None]] = (
        dataclasses.field(default_factory=list)
    )
    #: Called when the observer has found a NaN or Inf that no trace has seen. The listener also
    #: gets the call of the engine, if that is still at hand.
    non_finite: list[Callable[[C.NonFiniteEvent | None, BackwardCall | None], None]] = (
        dataclasses.field(default_factory=list)
    )
    #: Called before the log is judged, which may happen often and in the middle of a run.
    log_is_read: list[Callable[[], LogEntries]] = dataclasses.field(default_factory=list)
    #: Called at the end of a look, which is a few steps in a row that are judged in full.
    look_ends: list[Callable[[], LogEntries]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Loop:
    """The state that lasts for a whole watch or audit, and that all checks share.

    An audit has no observer, and fires no events.
    """

    log: Log
    roster: Roster
    #: Returns the current trace, and then the one from before it last restarted. The list is empty
    #: while tracing is off.
    recorders: Callable[[], list[C.Recorder]]
    clock: Clock = dataclasses.field(default_factory=Clock)
    observer: C.Observer | None = None
    events: Events = dataclasses.field(default_factory=Events)
    #: The queued reads of tensor values, which are done together once for each judged pass. The
    #: entries that a reader's `then` callback returns go into the log.
    batch: Batch = dataclasses.field(default_factory=Batch)
    #: The verdict on each weight that is frozen.
    frozen: dict[Weight, Verdict] = dataclasses.field(default_factory=dict)
    last_pass: Recording | None = None  # set only while tracing is on
    step: int = 1  # the number of the step that is under way

    @property
    def recorder(self) -> C.Recorder | None:
        """The current trace, or None while tracing is off."""
        return next(iter(self.recorders()), None)

    def read(self, step: int) -> None:
        """Do the reads that are queued in `batch`, and log their entries under this step."""
        self.log.see(step, *self.batch.read())

    def models_of(self, weights: Iterable[Weight]) -> list[nn.Module]:
        """Return the models that these weights belong to, leaving out any that no longer exist."""
        models = dict.fromkeys(weight.model for weight in weights if weight.model)
        return [module for model in models if (module := model.get()) is not None]


class Hooks(Protocol):
    """Lets a check listen to the patches in torch_/patches.py until the watch ends."""

    def listen(self, patch: Patch, listener: Callable[..., LogEntries | None]) -> None:
        """Call `listener` whenever the patch fires, and log the entries that it returns.

        The listener hears only of what the loop's own threads do outside a backward pass.
        """

    def guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `action` as a hook: unseen, and with any fault caught."""


@dataclasses.dataclass
class BackwardPass:
    """One backward pass. It holds the graph, so keep neither it nor its `evidence`."""

    step: int  # the number of the step that this pass leads up to
    bound: Bound  # the weights of each model that it reaches, in the order of evidence.subjects
    evidence: Evidence
    recording: Recording | None  # the trace up to its loss, which may be kept; None if untraced
    #: True for a call of autograd.grad, which counts only if a step follows it with no backward()
    #: in between.
    is_tentative: bool = False
    #: The weights that such a call asks about.
    asked: set[Weight] = dataclasses.field(default_factory=set)
    # The next four are set once the pass has run, and never for a pass that is only predicted.
    probe: C.EdgeProbe | None = None
    finite: FiniteCheck | None = None
    may_read_grads: bool = False
    grads: C.ValueChecks | None = None  # by position; only where the probe may not have seen all
    #: What the engine would be asked to compute. It is set only for a pass that is predicted.
    demand: C.Demand | None = None
    #: Whether costly work, such as the scan of the tape in `ops_named`, is due for this pass.
    is_scanned: bool = True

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
        """The weights that this step should move."""
        return self._held[0]

    @property
    def tensors(self) -> dict[Weight, Tensor]:
        """The tensor that the optimizer holds for each weight, unless that is a flat master."""
        return self._held[1]


class Check:
    """Detects one kind of fault. Its hooks only observe, and `judge` sees only what they logged.

    There is one instance for each watch or audit. The hooks of a pass and a step are called only
    for those that are judged in full. An audit is one pass that has not run, and a step that is not
    taken.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def begin(self, hooks: Hooks) -> None:
        """Subscribe to `loop.events` or to a patch. An audit does not call this."""

    def before_pass(self, running: BackwardPass) -> None:
        """Observe a backward pass that is about to run."""

    def after_pass(self, running: BackwardPass) -> LogEntries:
        """Return the entries to log for a backward pass that has run, or that is predicted."""
        return ()

    def before_step(self, step: OptimizerStep) -> LogEntries:
        """Return the entries to log for an optimizer step that is about to be taken."""
        return ()

    def after_step(self, step: OptimizerStep) -> LogEntries:
        """Return the entries to log after a step. Not called if a loss scaler has skipped it."""
        return ()

    def checkup(self, step: OptimizerStep) -> LogEntries:
        """Return the entries to log before a step that is not judged in full.

        This is called only before steps 4, 6, 8, 12, 16, 24 and so on.
        """
        return ()

    def at_end(self, has_died: bool) -> LogEntries:
        """Return the last entries to log. `has_died` says whether an error ended the program."""
        return ()

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Add what one rank's log shows to the report. This may run in another process."""

    @staticmethod
    def compare(logs: Mapping[int, Log]) -> Mapping[int, LogEntries]:
        """Return, by rank, the entries to add for what the logs of several ranks show together."""
        return {}
