"""The repeated layers of a model."""

from __future__ import annotations

from torch import nn


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists. A member that is only a list gives its own members."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        members = list(model.children())
        nested = (layers_of(m) if _is_a_stack(m) else [m] for m in members)
        return [layer for layers in nested for layer in layers]
    return [layer for child in model.children() for layer in layers_of(child)]


def _is_a_stack(module: nn.Module) -> bool:
    """A Sequential of different modules is one block."""
    kinds = {type(child) for child in module.children()}
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(kinds) == 1
