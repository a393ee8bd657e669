"""Frozen observations. Weights, models and optimizers go by number, and no record has a tensor."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.subjects import Identity
from gradwalk._evidence.trace import Site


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


class Arrival(NamedTuple):
    """What one pass, or several, brought to a weight."""

    verdict: Verdict
    grad: Grad = Grad.NONE  # after the pass
    suspect: Verdict | None = None  # may explain why .grad stayed empty or zero, though reached

    def then(self, later: Arrival) -> Arrival:
        """One pass that reaches it is enough. Of two misses, the more telling counts."""
        keeps = self.verdict.is_sound or self.verdict.vagueness < later.verdict.vagueness
        verdict = self.verdict if keeps and not later.verdict.is_sound else later.verdict
        return Arrival(verdict, max(self.grad, later.grad), self.suspect or later.suspect)


class Outcome(NamedTuple):
    """What one step of its optimizer found of a weight."""

    arrival: Arrival
    grad: Grad  # as the step began
    phase: int = 0  # of training; a new one begins when the optimizer gets new weights
    is_read_by_step: bool = True  # the optimizer is known to apply .grad, and nothing else
    awaits_factor: bool = False  # its zeros may be due to a weight that starts at zero
    cleared_at: Site = Site()


@dataclasses.dataclass(frozen=True)
class Sighting:
    """What a check has seen. A log counts equal ones together, so leave out what always differs."""


@dataclasses.dataclass(frozen=True)
class Alarm(Sighting):
    """One that a user should hear of without delay."""

    verdict: Verdict
    weights: frozenset[int] = frozenset()  # those that it concerns


@dataclasses.dataclass(frozen=True)
class Compared(Sighting):
    """A weight's values, against those at the last look."""

    weight: int
    has_moved: bool | None  # None if they could not be read
    is_held: bool
    is_early: bool = False  # straight after a step, so that the old values may yet be put back


@dataclasses.dataclass(frozen=True)
class PassRecord:
    step: int  # the one that it leads up to
    arrivals: Mapping[int, Arrival]
    sightings: Sequence[Sighting] = ()


@dataclasses.dataclass(frozen=True)
class StepRecord:
    step: int
    outcomes: Mapping[int, Outcome]
    sightings: Sequence[Sighting] = ()
