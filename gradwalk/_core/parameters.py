"""List a module's parameters quickly."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gradwalk._extension.load import W


def named_parameters(module: nn.Module) -> tuple[list[str], list[Tensor]]:
    """What `named_parameters(remove_duplicate=False)` gives, without its nested generators."""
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
    """Whether torch finds the members of such a module in its `__dict__`."""
    return (
        kind.named_modules is nn.Module.named_modules
        and kind.__getattribute__ is nn.Module.__getattribute__
        and not hasattr(kind, "_parameters")
        and not hasattr(kind, "_modules")
    )
