"""Read what optimizers hold, and find the tensors that a model keeps without registering them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.evidence.placement import local_values
from gradwalk._debug.torch_ import objects
from gradwalk._debug.torch_.batch import may_read_devices
from gradwalk._debug.torch_.objects import converted_parameter, own_name, unregistered
from gradwalk._walk.load import C


def listed(optimizer: object) -> list[Optimizer] | None:
    """Turn the user's `optimizer` argument into a list of unwrapped optimizers, or None.

    Raise TypeError if it is not an optimizer, a non-empty iterable of them, or None.
    """
    if optimizer is None:
        return None
    given: list[Any] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    # If the iterable is empty, check the object itself, so that an empty list is refused.
    to_check = given or [optimizer]
    for each in to_check:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer is or holds a {type(each).__name__}. "
                "Pass a torch.optim.Optimizer, a list of them, or None."
            )
    return list(map(_innermost, given))


def _innermost(optimizer: Any) -> Any:
    """Return the optimizer that really steps. Accelerate, Lightning and DeepSpeed wrap it."""
    inner = C.attributes_of(optimizer).get("optimizer")
    return _innermost(inner) if objects.is_a(inner, Optimizer) else optimizer


def is_built(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's __init__ has run, and it is not a wrapper of another."""
    groups = C.attributes_of(optimizer).get("param_groups")
    return objects.is_a(groups, list) and _innermost(optimizer) is optimizer


def is_torchs(optimizer: Optimizer) -> bool:
    """Return whether its step is one of torch's, which applies .grad and does nothing else."""
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim")


def rates(optimizer: Optimizer) -> list[float]:
    """Return the learning rate of each group. One that cannot be read counts as 1."""
    return [number_in(group.get("lr")) for group in optimizer.param_groups] or [1.0]


def number_in(rate: object) -> float:
    """Return the value of a rate or another setting, or 1 if that cannot be read."""
    if isinstance(rate, float | int):
        return rate
    values = local_values(rate)
    if values is None or values.numel() != 1 or not C.may_run_ops():
        return 1.0
    if values.is_cpu or may_read_devices():
        return float(values)
    return 1.0


def other_numbers(optimizer: Optimizer) -> list[float]:
    """Return the numbers in its groups other than the rates, such as a count of its steps."""
    settings = (pair for group in optimizer.param_groups for pair in group.items())
    return [value for key, value in settings if key != "lr" and isinstance(value, float | int)]


def group_numbers(optimizer: Optimizer) -> dict[int, int]:
    """Return the index of each parameter's group, by the parameter's id."""
    groups = enumerate(optimizer.param_groups)
    return {id(tensor): number for number, group in groups for tensor in group["params"]}


def held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    """Iterate over the tensors in all of the optimizer's groups."""
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def held_ids(*optimizers: Optimizer) -> set[int]:
    """Return the ids of the tensors that any of the optimizers holds."""
    return {id(tensor) for optimizer in optimizers for tensor in held_by(optimizer)}


def holds_all_of(outer: Optimizer, inner: Optimizer) -> bool:
    """Return whether `outer` holds every tensor that `inner` does."""
    return hasattr(inner, "param_groups") and held_ids(inner) <= held_ids(outer)


def count_frozen(optimizer: Optimizer) -> int:
    """Return how many of the optimizer's tensors do not require grad."""
    return sum(not tensor.requires_grad for tensor in held_by(optimizer))


def attribute_names(model: nn.Module) -> dict[int, str]:
    """Return the names of the tensors that the model keeps without registering them, by id."""
    names = {}
    for path, module in model.named_modules():
        buffers = {id(each) for each in module._buffers.values()}
        for name, tensor in unregistered(module):
            # A buffer is declared not to train, even if it requires grad to start a sum of losses.
            if id(tensor) in buffers and not isinstance(converted_parameter(tensor), nn.Parameter):
                continue
            names[id(converted_parameter(tensor))] = own_name(model, f"{path}.{name}".lstrip("."))
    return names
