"""The one place where the Python side uses torch's private interfaces."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor


def named_parameters(module: nn.Module) -> tuple[list[str], list[Tensor]]:
    """What `named_parameters(remove_duplicate=False)` gives, without its nested generators."""
    kind = type(module)
    if kind.named_parameters is not nn.Module.named_parameters:
        try:
            pairs = list(module.named_parameters(remove_duplicate=False))
        except TypeError:  # an override from before that argument
            pairs = list(module.named_parameters())
        return [name for name, _ in pairs], [parameter for _, parameter in pairs]

    names: list[str] = []
    parameters: list[Tensor] = []
    ancestors: set[int] = set()

    def visit(owner: nn.Module, prefix: str) -> None:
        for name, parameter in owner._parameters.items():
            if parameter is not None:
                names.append(prefix + name)
                parameters.append(parameter)
        if owner._modules:
            ancestors.add(id(owner))  # a module may keep its parent as an attribute
            for name, child in owner._modules.items():
                if child is not None and id(child) not in ancestors:
                    visit(child, f"{prefix}{name}.")
            ancestors.remove(id(owner))

    visit(module, "")
    return names, parameters


def lacks_values(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def _fsdp2_parameters() -> Iterator[Any]:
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
        for parameter in _fsdp2_parameters()
        for tensor in (parameter.sharded_param, getattr(parameter, "_unsharded_param", parameter))
    }
    return any(
        id(tensor) in managed
        or getattr(tensor, "_fsdp_flattened", False)
        or getattr(tensor, "_is_flat_param", False)
        for tensor in tensors
    )
