"""List a module's parameters quickly, and recognise those that FSDP keeps out of the graph."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwalk._walk.load import W


def named_parameters(module: nn.Module) -> tuple[list[str], list[Tensor]]:
    """Return the names and the tensors of `module.named_parameters(remove_duplicate=False)`.

    Where the modules override nothing, C++ lists them, which avoids torch's nested generators.
    """
    kind = type(module)
    if (
        kind.named_parameters is nn.Module.named_parameters
        and kind._named_members is nn.Module._named_members
        # In code that is being compiled, a call into the extension would break the graph.
        and not torch.compiler.is_dynamo_compiling()
    ):
        names, parameters, classes = W.parameters_of(module)
        if all(map(_has_plain_tables, classes)):
            return names, parameters
    try:
        pairs = list(module.named_parameters(remove_duplicate=False))
    except (TypeError, RecursionError):  # an override without that argument, or a cycle
        pairs = list(module.named_parameters())
    return [name for name, _ in pairs], [parameter for _, parameter in pairs]


def _has_plain_tables(kind: type[nn.Module]) -> bool:
    """Return whether torch finds the members of such a module in its `__dict__`."""
    return (
        kind.named_modules is nn.Module.named_modules
        and kind.__getattribute__ is nn.Module.__getattribute__
        and not hasattr(kind, "_parameters")
        and not hasattr(kind, "_modules")
    )


def fsdp2_states() -> Iterator[Any]:
    """Yield the state that FSDP2 keeps for each parameter."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if not registry:
        return
    for state in list(registry._module_state_mapping.values()):
        if callable(state):  # it is a weak reference
            state = state()
        groups = getattr(state, "_fsdp_param_groups", None)
        if not groups:
            groups = [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            yield from getattr(group, "fsdp_params", ())


def any_in_fsdp(tensors: Iterable[object]) -> bool:
    """Return whether FSDP manages any of these tensors that requires grad.

    FSDP computes with, or delivers gradients to, other tensors in the place of those it manages.
    """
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
    """Return whether this is one of FSDP1's flat parameters."""
    return hasattr(tensor, "_is_flat_param")


def is_flattened(tensor: object) -> bool:
    """Return whether FSDP1 has copied this tensor into a flat parameter."""
    return getattr(tensor, "_fsdp_flattened", False) and not is_flat_parameter(tensor)
