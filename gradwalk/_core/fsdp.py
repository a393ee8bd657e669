"""Recognise the parameters of FSDP, of which a graph cannot tell whether they get a gradient."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def fsdp2_states() -> Iterator[Any]:
    """What FSDP2 keeps of each parameter."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for state in list(registry._module_state_mapping.values()) if registry else ():
        state = state() if callable(state) else state
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or [getattr(state, "_fsdp_param_group", None)]:
            yield from getattr(group, "fsdp_params", ())


def any_in_fsdp(tensors: Iterable[object]) -> bool:
    """Whether FSDP computes with, or delivers gradients to, others in the place of one of these."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    managed = {
        id(tensor)
        for parameter in fsdp2_states()
        for tensor in (parameter.sharded_param, getattr(parameter, "_unsharded_param", parameter))
    }
    return any(
        tensor.requires_grad
        for tensor in tensors
        if isinstance(tensor, Tensor)
        and (id(tensor) in managed or is_flattened(tensor) or is_flat_parameter(tensor))
    )


def is_flat_parameter(tensor: object) -> bool:
    return hasattr(tensor, "_is_flat_param")


def is_flattened(tensor: object) -> bool:
    """Whether FSDP1 has copied it into a flat parameter."""
    return getattr(tensor, "_fsdp_flattened", False) and not is_flat_parameter(tensor)
