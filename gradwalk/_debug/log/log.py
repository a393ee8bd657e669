"""One process's records. Equal ones are counted together, so it does not grow with the run."""

from __future__ import annotations

import collections
import dataclasses
import enum
import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.evidence.subjects import Identity
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.report.content import Content


class Grad(enum.IntEnum):
    """What a .grad held. More is better, and what was not read is never blamed."""

    NONE = 0
    ZEROS = 1
    UNREAD = 2
    VALUES = 3


class Role(enum.Enum):
    PARAMETER = enum.auto()  # of a model
    UNREGISTERED = enum.auto()  # a leaf of the loss that model.parameters() leaves out
    LOOSE = enum.auto()  # only an optimizer has it
    INPUT = enum.auto()  # it was asked about, and need not learn


class Holding(enum.Enum):
    """How an optimizer holds a weight."""

    NOT = enum.auto()
    ITSELF = enum.auto()
    SHARE = enum.auto()  # this rank's part of it, as under FSDP
    MASTER = enum.auto()  # a copy of its own, mostly in float32
    FLAT_MASTER = enum.auto()  # a copy among those of others, as under ZeRO


class ModelRecord(NamedTuple):
    label: str  # goes before its parameters' names, if the program has several models
    has_run: bool = False


class WeightRecord(NamedTuple):
    identity: Identity
    role: Role
    model: int | None = None
    optimizer: int | None = None
    holding: Holding = Holding.NOT
    is_trainable: bool = True
    is_half: bool = False  # it has 16 bits


class Received(NamedTuple):
    """What one pass, or several, brought to a weight."""

    verdict: Verdict
    grad: Grad = Grad.NONE  # after the pass
    suspect: Verdict | None = None  # may explain why .grad stayed empty or zero, though reached
    zeroed_at: Verdict | None = None  # the op at which its gradient turned to zeros

    def then(self, later: Received) -> Received:
        """One pass that reaches it is enough. Of two misses, the more telling counts."""
        keeps = self.verdict.is_sound or self.verdict.vagueness < later.verdict.vagueness
        verdict = self.verdict if keeps and not later.verdict.is_sound else later.verdict
        grad = max(self.grad, later.grad)
        return Received(verdict, grad, self.suspect or later.suspect, later.zeroed_at)


class Outcome(NamedTuple):
    """What one step of its optimizer found of a weight."""

    arrival: Received
    grad: Grad  # as the step began
    is_read_by_step: bool = True  # the optimizer is known to apply .grad, and nothing else
    awaits_factor: bool = False  # its zeros may be due to a weight that starts at zero
    cleared_at: Site = Site()
    is_shared: bool = False  # the optimizer holds one flat tensor for it and others


@dataclasses.dataclass(frozen=True)
class LogEntry:
    """What a check has seen. A log counts equal ones together, so leave out what always differs."""


@dataclasses.dataclass(frozen=True)
class UrgentEntry(LogEntry):
    """One that a user should hear of without delay."""

    verdict: Verdict
    weights: frozenset[int] = frozenset()  # those that it concerns


@dataclasses.dataclass(frozen=True)
class Warned(UrgentEntry):
    """A warning that needs no more judging. It goes into the report with its first step."""


@dataclasses.dataclass(frozen=True)
class Compared(LogEntry):
    """A weight's values, against those at the last look."""

    weight: int
    has_moved: bool | None  # None if they could not be read
    is_held: bool
    is_early: bool = False  # straight after a step, so that the old values may yet be put back


@dataclasses.dataclass(frozen=True)
class PassRecord:
    step: int  # the one that it leads up to
    arrivals: Mapping[int, Received]
    entries: Sequence[LogEntry] = ()


S = TypeVar("S", bound=LogEntry)


class Span(NamedTuple):
    """When something was seen."""

    first: int  # these two are steps
    last: int
    first_pass: int
    last_pass: int
    times: int = 1


def _count(spans: dict[Any, Span], key: object, step: int, passes: int) -> None:
    if before := spans.get(key):
        last, times = max(before.last, step), before.times + 1
        spans[key] = Span(before.first, last, before.first_pass, passes, times)
    else:
        spans[key] = Span(step, step, passes, passes)


class Condition(enum.IntEnum):
    """What may hold of a weight at a step, as the native observer sees it.

    The order is that of Condition in csrc/observe/timeline.h.
    """

    FROZEN = 0
    FED = 1  # the step finds a new gradient in .grad, which is not all zeros
    UNREACHED = 2  # no pass has had it in its graph, though it is trainable
    MISSED = 3  # that, and it is not fed either
    EMPTY = 4  # a pass has reached it, and yet it is not fed, though the loss is not zero
    STILL = 5  # it is fed, and a sample of its values is as it was
    STALE = 6  # its .grad still has what the last step applied
    NO_RATE = 7  # its learning rate is zero, or next to nothing
    NEGATIVE_RATE = 8
    EXPLODING = 9  # only for the first tensor of an optimizer, and then of all that this holds
    # These two count passes.
    IDLE = 10  # no pass reaches it; only for a tensor whose misses no step tells of
    UNAPPLIED = 11  # passes reach it, and no step follows


class Streak(NamedTuple):
    """The steps in a row for which a condition has held, up to now."""

    length: int = 0
    longest: int = 0  # of the earlier streaks
    times: int = 0  # in all streaks
    first_step: int = 0

    def is_for_good(self, least: int = 3) -> bool:
        """What comes and goes is part of a schedule, so this must outlast the earlier streaks."""
        return self.length >= 2 * self.longest + least


@dataclasses.dataclass
class WeightLog:
    record: WeightRecord
    # From the passes and steps that were judged in full.
    outcomes: dict[Outcome, Span] = dataclasses.field(default_factory=dict)
    since_step: Received | None = None
    last_pass: int = 0  # that it had an arrival in
    stepped_after: int = 0  # the pass that its last step followed
    # From every step.
    streaks: dict[Condition, Streak] = dataclasses.field(default_factory=dict)
    steps: int = 0  # the number of its last step
    ticks: int = 0  # how many steps, or else passes, the streaks have counted
    first_step: int = 0  # that was under way when a pass first reached it

    @property
    def was_reached(self) -> bool:
        arrivals = (self.since_step, *(outcome.arrival for outcome in self.outcomes))
        return any(arrival and arrival.verdict.is_sound for arrival in arrivals)

    def streak(self, condition: Condition) -> Streak:
        return self.streaks.get(condition, Streak())


class WatchGap(enum.Enum):
    """What a watch could not see."""

    FAULT = enum.auto()  # of gradwalk's own
    CHILD_PROCESS = enum.auto()  # a forked child of a test or a cell has trained
    LOST_MODEL = enum.auto()
    RUNS_TESTS = enum.auto()  # it takes a whole run of pytest for one program
    NEW_WEIGHTS = enum.auto()  # some did just what earlier ones had done, and were not named


class Extras(NamedTuple):
    """The checks that run only on request."""

    all_cuts: bool = False
    verify: bool = False


@dataclasses.dataclass
class Log:
    # What kind of log it is.
    is_predicted: bool = False  # from the graph of one pass that has not run
    is_model_given: bool = False
    has_bystanders: bool = False  # models may belong to other tests or cells
    extras: Extras = Extras()  # noqa: RUF009
    ranks: int = 1
    stage: str = ""  # the name of this rank's part of a pipeline

    models: dict[int, ModelRecord] = dataclasses.field(default_factory=dict)
    weights: dict[int, WeightLog] = dataclasses.field(default_factory=dict)
    entries: dict[type, dict[Any, Span]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    #: By check, what only serves to compare ranks. Without it, the logs of most ranks are equal.
    of_rank: dict[str, Any] = dataclasses.field(default_factory=dict)
    gaps: dict[WatchGap, str] = dataclasses.field(default_factory=dict)  # with any details
    crash: Content | None = None  # the diagnosis of an error that no pass has followed

    passes: int = 0
    steps: int = 0  # the most that one optimizer has taken
    idle_steps: int = 0  # before the first pass
    stepped_after: int = 0  # the pass that the last step followed
    has_ended: bool = False

    def add_pass(self, record: PassRecord) -> None:
        self.passes += 1
        for number in record.arrivals.keys() & self.weights.keys():
            weight, arrival = self.weights[number], record.arrivals[number]
            if earlier := weight.since_step:
                # What a pass for another optimizer left in .grad may be cleared with good reason.
                is_stale = weight.last_pass <= self.stepped_after
                arrival = (earlier._replace(grad=Grad.NONE) if is_stale else earlier).then(arrival)
            weight.since_step, weight.last_pass = arrival, self.passes
        self.see(record.step, *record.entries)

    def add_step(self, step: int, outcomes: Mapping[int, Outcome]) -> None:
        self.steps, self.stepped_after = max(self.steps, step), self.passes
        for number in outcomes.keys() & self.weights.keys():
            weight = self.weights[number]
            _count(weight.outcomes, outcomes[number], step, self.passes)
            weight.since_step, weight.stepped_after = None, self.passes

    def see(self, step: int, *entries: LogEntry) -> None:
        for entry in entries:
            _count(self.entries[type(entry)], entry, step, self.passes)

    def seen(self, kind: type[S]) -> dict[S, Span]:
        return self.entries.get(kind, {})

    def note_run(self, model: int) -> None:
        self.models[model] = self.models[model]._replace(has_run=True)

    def forget_error(self, kind: type[LogEntry]) -> None:
        self.entries.pop(kind, None)
        self.crash = None

    def with_entries(self, more: Sequence[LogEntry]) -> Log:
        kinds = collections.defaultdict(dict, {k: dict(own) for k, own in self.entries.items()})
        log = dataclasses.replace(self, entries=kinds)
        log.see(0, *more)
        return log

    def identities(self, numbers: Iterable[int]) -> list[Identity]:
        return [self.weights[n].record.identity for n in sorted(numbers) if n in self.weights]

    def shown_step(self, step: int) -> int | None:
        return None if self.is_predicted else step

    def dated(self, verdict: Verdict, span: Span) -> Verdict:
        """With its first step or, in a loop that takes none, its first pass."""
        if not self.steps and span.first_pass > 1:
            return verdict.noting(f"First seen in backward pass {span.first_pass:,}.")
        return dataclasses.replace(verdict, step=self.shown_step(span.first))

    def dump(self) -> tuple[bytes, bytes]:
        """What many ranks have in common, and the rest."""
        common = dataclasses.replace(self, entries=dict(self.entries), of_rank={})
        return pickle.dumps(common), pickle.dumps(self.of_rank)


def load(part: bytes) -> Any:
    """One part of what `Log.dump` gave."""
    return _Records(io.BytesIO(part)).load()


class _Records(pickle.Unpickler):
    """It comes through a store that anyone on the network may write to, so it may run nothing."""

    def find_class(self, module: str, name: str) -> Any:
        homes = ("log.", "checks.", "report.", "causes.verdict", "evidence.")
        is_ours = module.startswith(tuple(f"gradwalk._debug.{home}" for home in homes))
        found = super().find_class(module, name) if is_ours else None
        is_class = isinstance(found, type) and found.__module__ == module
        if is_class and (dataclasses.is_dataclass(found) or issubclass(found, tuple | enum.Enum)):  # type: ignore[arg-type]
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a log")
