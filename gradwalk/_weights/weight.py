"""Handles on a loop's weights, models and optimizers. None of them keeps anything alive."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._evidence.subjects import Subject
from gradwalk._frameworks import deepspeed
from gradwalk._log.records import Holding, Role


@dataclasses.dataclass(eq=False)
class Model:
    number: int
    get: weakref.ref[nn.Module]
    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)  # its parameters, by name


@dataclasses.dataclass(eq=False)
class Holder:
    """An optimizer."""

    number: int
    get: weakref.ref[Optimizer]
    steps: int = 0  # watched or not, with those of the optimizer that it took over from
    calls: int = 0  # of step(). Unlike `steps`, equal on all ranks, whatever a scaler skips
    stepped_after: int = 0  # the pass that its last watched step followed
    has_new_group: bool = True  # since that step
    steps_in_backward: bool = False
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
    holder: Holder | None = None
    holding: Holding = Holding.NOT
    last_holder: Holder | None = None  # the last to step it
    phase: int = 0  # see Outcome
    tensor_id: int = 0  # of what an optimizer would hold, if it had no master


#: For each weight, its names and its tensors as they are now.
Bound: TypeAlias = dict[Weight, Subject]


def memory_of(subject: Subject) -> Tensor:
    """The values that must change on this rank."""
    held = subject.held
    assert isinstance(held, Tensor)
    share = deepspeed.share_of(held)
    return held if share is None else share


def grad_of(tensor: object) -> Tensor | None:
    return tensor.grad if isinstance(tensor, Tensor) and tensor.is_leaf else None
