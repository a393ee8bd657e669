"""Handles on a loop's weights, models and optimizers, and the matching of masters to weights.

A *master* is a copy of a weight, mostly in float32, that an optimizer steps in the weight's place.
"""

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
    """A weak handle on a model, with the weights that are its parameters."""

    number: int
    get: weakref.ref[nn.Module]
    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)  # its parameters, by name


@dataclasses.dataclass(eq=False)
class OptimizerHandle:
    """A weak handle on an optimizer, with the count of its steps."""

    number: int
    get: weakref.ref[Optimizer]
    steps: int = 0  # including those of the optimizer that it took over from
    stepped_after: int = 0  # the pass that its last step followed
    steps_in_backward: bool = False
    #: The timelines of the values that change with its step, though it holds only their copies.
    copied: list[C.Timeline] = dataclasses.field(default_factory=list)
    #: The models whose weights it steps through flat masters, which are all that it holds.
    behind_masters: set[Model] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Weight:
    """One thing that should learn, such as a parameter.

    It has no reference to its tensors, since torch.utils.swap_tensors refuses even a weak one. The
    Roster *binds* it to them for a moment, and under FSDP they are different tensors each time.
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
        """The model or optimizer that keeps this weight's tensor alive."""
        if self.role is Role.LOOSE or self.model is None:
            return self.optimizer_handle
        return self.model

    def is_fed(self) -> bool:
        """Return whether its last step found a gradient for it."""
        streaks = self.streaks()
        return all(
            streaks.get(condition, Streak()).length == 0
            for condition in (Condition.FROZEN, Condition.MISSED, Condition.IDLE)
        )

    def streaks(self) -> dict[Condition, Streak]:
        """Return the observer's streak for each condition of this weight.

        If the weight has a master, the conditions on the learning rate and on .grad come from that.
        """
        own = self.timeline.streaks() if self.timeline else {}
        if self.master_timeline:
            from_master = [
                Condition.NO_RATE,
                Condition.NEGATIVE_RATE,
                Condition.STALE,
                Condition.FED,
            ]
            from_master += [Condition.EMPTY, Condition.MISSED, Condition.UNAPPLIED]
            if self.holding is Holding.FLAT_MASTER:
                from_master.append(Condition.STILL)
            masters = self.master_timeline.streaks()
            # The gradient that a flat master gets may all belong to other weights.
            if self.holding is Holding.FLAT_MASTER:
                was_reached = self.timeline and self.timeline.last_pass
                if not was_reached:
                    masters.pop(Condition.FED, None)
            own = {key: streak for key, streak in own.items() if key not in from_master}
            own |= {key: streak for key, streak in masters.items() if key in from_master}
        return {Condition(key): Streak(*streak) for key, streak in own.items()}


#: For each weight, its names and its tensors as they are now.
Bound: TypeAlias = dict[Weight, Subject]


def memory_of(subject: Subject) -> Tensor:
    """Return the tensor whose values must change on this rank when the weight learns."""
    held = subject.held
    assert isinstance(held, Tensor)
    share = placement.share_of(held)
    return held if share is None else share


def form_of(tensor: Tensor) -> object:
    """Return what a checksum depends on, besides the values."""
    values = C.local_values(tensor)
    return None if values is None else (values.dtype, values.device.type, values.stride())


def grad_of(tensor: object) -> Tensor | None:
    """Return the .grad of a leaf tensor, and None for anything else."""
    return tensor.grad if isinstance(tensor, Tensor) and tensor.is_leaf else None


def masters_by_values(masters: Sequence[Tensor], unheld: Bound) -> dict[int, Weight]:
    """Pair each master with a weight that has the same values. Return the weights by master id.

    Weights with equal values, as normalisation layers have at first, are taken in order.
    """
    tensors = {weight: memory_of(subject) for weight, subject in unheld.items()}
    dtypes = collections.defaultdict(set)
    for tensor in tensors.values():
        dtypes[tensor.shape].add(tensor.dtype)
    batch = Batch()
    of_weights = batch.add(C.Checksums([*tensors.values()]))
    of_masters = []
    for master in masters:
        values = placement.local_values(master)
        if values is not None:
            for dtype in dtypes[master.shape]:
                of_masters.append((master, dtype, batch.add(C.Checksums([values.to(dtype)]))))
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

    On several ranks, each may hold only its slice of them, and the slices may differ in length.
    """
    room = sum(master.numel() for master in masters if master.dim() == 1)
    by_model = collections.defaultdict(list)
    for weight in unheld:
        by_model[weight.model].append(weight)
    choices = (list(unheld), *by_model.values())
    sizes = [(sum(unheld[weight].values for weight in weights), weights) for weights in choices]
    exact_fit = next((weights for size, weights in sizes if size == room), None)
    if exact_fit:
        return exact_fit
    return next((weights for size, weights in sizes if ranks > 1 and 0 < room < size), [])
