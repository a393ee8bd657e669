"""Handles on a loop's weights, models and optimizers, and the matching of masters to them."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.evidence import placement
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.log.log import Condition, Holding, Role, Streak
from gradwalk._debug.torch_.batch import Batch
from gradwalk._walk.load import C


@dataclasses.dataclass(eq=False)
class Model:
    number: int
    get: weakref.ref[nn.Module]
    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)  # its parameters, by name


@dataclasses.dataclass(eq=False)
class OptimizerHandle:
    """An optimizer."""

    number: int
    get: weakref.ref[Optimizer]
    steps: int = 0  # with those of the optimizer that it took over from
    stepped_after: int = 0  # the pass that its last step followed
    steps_in_backward: bool = False
    #: The timelines of the values that change with its step, though it holds only their copies.
    copied: list[C.Timeline] = dataclasses.field(default_factory=list)
    #: The models whose weights it steps through flat masters, which are all that it holds.
    behind_masters: set[Model] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Weight:
    """One thing that should learn.

    It has no reference to its tensors, since torch.utils.swap_tensors refuses even a weak one. The
    Roster *binds* it to them for a moment, and under FSDP they are others each time.
    """

    number: int
    role: Role
    model: Model | None = None
    optimizer_handle: OptimizerHandle | None = None
    holding: Holding = Holding.NOT
    last_optimizer_handle: OptimizerHandle | None = None  # the last to step it
    timeline: C.Timeline | None = None  # of its own tensor, or its share of that
    master_timeline: C.Timeline | None = None  # of what its optimizer steps in its place
    tensor_id: int = 0  # of what an optimizer would hold, if it had no master

    @property
    def owner(self) -> Model | OptimizerHandle | None:
        """What keeps its tensor alive."""
        return (
            self.optimizer_handle
            if self.role is Role.LOOSE
            else self.model or self.optimizer_handle
        )

    def is_fed(self) -> bool:
        """Return whether its last step found a gradient for it."""
        streaks = self.streaks()
        return all(
            streaks.get(condition, Streak()).length == 0
            for condition in (Condition.FROZEN, Condition.MISSED, Condition.IDLE)
        )

    def streaks(self) -> dict[Condition, Streak]:
        """Return what the observer has counted of it. Only a master knows the rate and .grad."""
        own = self.timeline.streaks() if self.timeline else {}
        if self.master_timeline:
            shared = [Condition.NO_RATE, Condition.NEGATIVE_RATE, Condition.STALE, Condition.FED]
            shared += [Condition.EMPTY, Condition.MISSED, Condition.UNAPPLIED]
            if self.holding is Holding.FLAT_MASTER:
                shared.append(Condition.STILL)
            masters = self.master_timeline.streaks()
            # What a flat master gets may all be for others.
            if self.holding is Holding.FLAT_MASTER and not (
                self.timeline and self.timeline.last_pass
            ):
                masters.pop(Condition.FED, None)
            own = {key: streak for key, streak in own.items() if key not in shared}
            own |= {key: streak for key, streak in masters.items() if key in shared}
        return {Condition(key): Streak(*streak) for key, streak in own.items()}


#: For each weight, its names and its tensors as they are now.
Bound: TypeAlias = dict[Weight, Subject]


def memory_of(subject: Subject) -> Tensor:
    """The values that must change on this rank."""
    held = subject.held
    assert isinstance(held, Tensor)
    share = placement.share_of(held)
    return held if share is None else share


def form_of(tensor: Tensor) -> object:
    """Return what a checksum depends on, besides the values."""
    values = C.local_values(tensor)
    return None if values is None else (values.dtype, values.device.type, values.stride())


def grad_of(tensor: object) -> Tensor | None:
    return tensor.grad if isinstance(tensor, Tensor) and tensor.is_leaf else None


def masters_by_values(masters: Sequence[Tensor], unheld: Bound) -> dict[int, Weight]:
    """By the master's id. Weights with equal values, as norms have at first, are taken in order."""
    tensors = {weight: memory_of(subject) for weight, subject in unheld.items()}
    dtypes = collections.defaultdict(set)
    for tensor in tensors.values():
        dtypes[tensor.shape].add(tensor.dtype)
    batch = Batch()
    of_weights = batch.add(C.Checksums([*tensors.values()]))
    of_masters = [
        (master, dtype, batch.add(C.Checksums([values.to(dtype)])))
        for master in masters
        if (values := placement.local_values(master)) is not None
        for dtype in dtypes[master.shape]
    ]
    batch.read()
    alike = collections.defaultdict[object, list[Weight]](list)
    for (weight, tensor), checksum in zip(tensors.items(), of_weights.results, strict=True):
        if checksum is not None:
            alike[tensor.shape, tensor.dtype, checksum].append(weight)
    found, last = {}, -1
    for master, dtype, checksums in of_masters:
        if equal := alike[master.shape, dtype, checksums.results[0]]:
            weight = next((each for each in equal if each.number > last), equal[0])
            equal.remove(weight)
            found[id(master)], last = weight, weight.number
    return found


def masters_by_size(masters: Sequence[Tensor], unheld: Bound, ranks: int) -> list[Weight]:
    """Return the weights, of all the models or of one, that these flat tensors have room for.

    On several ranks, each may hold only its stretch of them, and those may differ in length.
    """
    room = sum(master.numel() for master in masters if master.dim() == 1)
    by_model = collections.defaultdict(list)
    for weight in unheld:
        by_model[weight.model].append(weight)
    choices = (list(unheld), *by_model.values())
    sizes = [(sum(unheld[weight].values for weight in them), them) for them in choices]
    whole = (them for size, them in sizes if size == room)
    shares = (them for size, them in sizes if ranks > 1 and 0 < room < size)
    return next(whole, None) or next(shares, [])
