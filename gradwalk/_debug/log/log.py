"""The log of what one process has seen.

Equal records are counted together, so the log does not grow with the run.
"""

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
    """What a .grad held. Higher is better, and a .grad that was not read is never blamed."""

    NONE = 0
    ZEROS = 1
    UNREAD = 2
    VALUES = 3


class Role(enum.Enum):
    """What kind of tensor a weight is."""

    PARAMETER = enum.auto()  # of a model
    UNREGISTERED = enum.auto()  # a leaf of the loss that model.parameters() leaves out
    LOOSE = enum.auto()  # only an optimizer has it
    INPUT = enum.auto()  # it was asked about, and need not learn


class Holding(enum.Enum):
    """How an optimizer holds a weight."""

    NOT = enum.auto()
    ITSELF = enum.auto()
    SHARE = enum.auto()  # this rank's part of it, as under FSDP
    MASTER = enum.auto()  # a separate copy of it, mostly in float32
    FLAT_MASTER = enum.auto()  # a copy in one flat tensor with others, as under ZeRO


class ModelRecord(NamedTuple):
    """What the log keeps of a model."""

    label: str  # goes before its parameters' names, if the program has several models
    has_run: bool = False


class WeightRecord(NamedTuple):
    """What the log keeps of a weight itself. `model` and `optimizer` are their numbers."""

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
        """Combine this with what a later pass brought.

        One pass that reaches the weight is enough. Of two misses, the more telling one counts.
        """
        is_better = self.verdict.is_sound or self.verdict.vagueness < later.verdict.vagueness
        verdict = self.verdict if is_better and not later.verdict.is_sound else later.verdict
        grad = max(self.grad, later.grad)
        return Received(verdict, grad, self.suspect or later.suspect, later.zeroed_at)


class Outcome(NamedTuple):
    """What one step of its optimizer found of a weight."""

    arrival: Received
    grad: Grad  # as the step began
    is_read_by_step: bool = True  # the optimizer is known to apply .grad, and nothing else
    awaits_factor: bool = False  # its zeros may be due to a weight that starts at zero
    cleared_at: Site = Site()  # where .grad was cleared between the pass and the step
    is_shared: bool = False  # the optimizer holds one flat tensor for it and others


@dataclasses.dataclass(frozen=True)
class LogEntry:
    """A frozen record of something that a check has seen.

    A log counts equal entries together, so leave out any field that differs at every step.
    """


@dataclasses.dataclass(frozen=True)
class UrgentEntry(LogEntry):
    """An entry that the user should hear of without delay."""

    verdict: Verdict
    weights: frozenset[int] = frozenset()  # the numbers of the weights that it concerns


@dataclasses.dataclass(frozen=True)
class Warned(UrgentEntry):
    """A warning that needs no more judging. It goes into the report with its first step."""


@dataclasses.dataclass(frozen=True)
class Compared(LogEntry):
    """The result of comparing a weight's values with those that were last read."""

    weight: int
    has_moved: bool | None  # None if they could not be read
    is_held: bool
    is_early: bool = False  # straight after a step, so that the old values may yet be put back


@dataclasses.dataclass(frozen=True)
class PassRecord:
    """What one backward pass brought to each weight, by number, and what the checks saw in it."""

    step: int  # the step that the pass leads up to
    arrivals: Mapping[int, Received]
    entries: Sequence[LogEntry] = ()


S = TypeVar("S", bound=LogEntry)


class Span(NamedTuple):
    """When something was first and last seen, and how many times."""

    first: int  # these two are steps
    last: int
    first_pass: int
    last_pass: int
    times: int = 1


def _count(spans: dict[Any, Span], key: object, step: int, passes: int) -> None:
    """Record that `key` was seen once more, at this step and after this many passes."""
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
    MISSED = 3  # it is UNREACHED, and it is not fed either
    EMPTY = 4  # a pass has reached it, and yet it is not fed, though the loss is not zero
    STILL = 5  # it is fed, and a sample of its values is as it was
    STALE = 6  # its .grad still has what the last step applied
    NO_RATE = 7  # its learning rate is zero, or next to nothing
    NEGATIVE_RATE = 8
    EXPLODING = 9  # counted on an optimizer's first tensor, for the gradient of all that it holds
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
        """Return whether the condition seems to have come to stay.

        A condition that comes and goes is part of a schedule. So the streak must be twice as long
        as any earlier one, and `least` steps more.
        """
        return self.length >= 2 * self.longest + least


@dataclasses.dataclass
class WeightLog:
    """All that the log knows of one weight."""

    record: WeightRecord
    # From the passes and steps that were judged in full.
    outcomes: dict[Outcome, Span] = dataclasses.field(default_factory=dict)
    since_step: Received | None = None  # what the passes since its last step have brought
    last_pass: int = 0  # the last pass that added to `since_step`
    stepped_after: int = 0  # the pass that its last step followed
    # From every step.
    streaks: dict[Condition, Streak] = dataclasses.field(default_factory=dict)
    steps: int = 0  # the number of its last step
    ticks: int = 0  # how many steps, or else passes, the streaks have counted
    first_step: int = 0  # the step that was under way when a pass first reached it

    @property
    def was_reached(self) -> bool:
        """Whether any pass that was judged has reached this weight."""
        arrivals = (self.since_step, *(outcome.arrival for outcome in self.outcomes))
        return any(arrival and arrival.verdict.is_sound for arrival in arrivals)

    def streak(self, condition: Condition) -> Streak:
        """Return the streak of a condition, which is empty if the condition has never held."""
        return self.streaks.get(condition, Streak())


class WatchGap(enum.Enum):
    """What a watch could not see."""

    FAULT = enum.auto()  # an exception in gradwalk's own code
    CHILD_PROCESS = enum.auto()  # a forked child of a test or a cell has trained
    LOST_MODEL = enum.auto()  # a model was gone before its parameters could be named
    RUNS_TESTS = enum.auto()  # it takes a whole run of pytest for one program
    NEW_WEIGHTS = enum.auto()  # new weights behaved just like earlier ones, and were not named


class Extras(NamedTuple):
    """The checks that run only on request."""

    all_cuts: bool = False
    verify: bool = False


@dataclasses.dataclass
class Log:
    """All that one process has seen of a loop, as plain data that ranks can exchange."""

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
    idle_steps: int = 0  # the steps before the first pass
    stepped_after: int = 0  # the pass that the last step followed
    has_ended: bool = False

    def add_pass(self, record: PassRecord) -> None:
        """Count a pass, and add what it brought to what each weight has had since its step."""
        self.passes += 1
        for number in record.arrivals.keys() & self.weights.keys():
            weight, arrival = self.weights[number], record.arrivals[number]
            if earlier := weight.since_step:
                # What a pass for another optimizer left in .grad may be cleared with good reason.
                is_stale = weight.last_pass <= self.stepped_after
                if is_stale:
                    earlier = earlier._replace(grad=Grad.NONE)
                arrival = earlier.then(arrival)
            weight.since_step, weight.last_pass = arrival, self.passes
        self.see(record.step, *record.entries)

    def add_step(self, step: int, outcomes: Mapping[int, Outcome]) -> None:
        """Count a step, and record its outcome for each weight, by the weight's number."""
        self.steps, self.stepped_after = max(self.steps, step), self.passes
        for number in outcomes.keys() & self.weights.keys():
            weight = self.weights[number]
            _count(weight.outcomes, outcomes[number], step, self.passes)
            weight.since_step, weight.stepped_after = None, self.passes

    def see(self, step: int, *entries: LogEntry) -> None:
        """Record that these entries were seen at `step`."""
        for entry in entries:
            _count(self.entries[type(entry)], entry, step, self.passes)

    def seen(self, kind: type[S]) -> dict[S, Span]:
        """Return the entries of exactly this class, each with when it was seen."""
        return self.entries.get(kind, {})

    def note_run(self, model: int) -> None:
        """Record that the model with this number has run."""
        self.models[model] = self.models[model]._replace(has_run=True)

    def forget_error(self, kind: type[LogEntry]) -> None:
        """Drop the entries of this class, and the diagnosis of the crash."""
        self.entries.pop(kind, None)
        self.crash = None

    def with_entries(self, more: Sequence[LogEntry]) -> Log:
        """Return a shallow copy of the log that also has the entries in `more`."""
        kinds = collections.defaultdict(dict, {k: dict(own) for k, own in self.entries.items()})
        log = dataclasses.replace(self, entries=kinds)
        log.see(0, *more)
        return log

    def identities(self, numbers: Iterable[int]) -> list[Identity]:
        """Return the identities of the weights with these numbers, if they are still logged."""
        return [self.weights[n].record.identity for n in sorted(numbers) if n in self.weights]

    def shown_step(self, step: int) -> int | None:
        """Return the step as a report shows it, which is None for a pass that was predicted."""
        return None if self.is_predicted else step

    def dated(self, verdict: Verdict, span: Span) -> Verdict:
        """Return the verdict with its first step or, in a loop that takes none, its first pass."""
        if not self.steps and span.first_pass > 1:
            return verdict.noting(f"First seen in backward pass {span.first_pass:,}.")
        return dataclasses.replace(verdict, step=self.shown_step(span.first))

    def dump(self) -> tuple[bytes, bytes]:
        """Pickle the log in two parts: what many ranks have in common, and `of_rank`."""
        common = dataclasses.replace(self, entries=dict(self.entries), of_rank={})
        return pickle.dumps(common), pickle.dumps(self.of_rank)


def load(part: bytes) -> Any:
    """Unpickle one of the two parts that `Log.dump` returned."""
    return _LogUnpickler(io.BytesIO(part)).load()


class _LogUnpickler(pickle.Unpickler):
    """Loads only gradwalk's own record classes.

    A log comes through a store that anyone on the network may write to, so loading must run no
    code.
    """

    def find_class(self, module: str, name: str) -> Any:
        packages = ("log.", "checks.", "report.", "causes.verdict", "evidence.")
        is_ours = module.startswith(tuple(f"gradwalk._debug.{package}" for package in packages))
        found = super().find_class(module, name) if is_ours else None
        is_class = isinstance(found, type) and found.__module__ == module
        if is_class and (dataclasses.is_dataclass(found) or issubclass(found, tuple | enum.Enum)):  # type: ignore[arg-type]
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a log")
