"""FSDP computes with other tensors than those that its optimizer holds."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradwalk._core.fsdp import fsdp2_states


class Sharded(NamedTuple):
    """A parameter under FSDP."""

    names: list[str]
    in_graph: Tensor  # what the forward pass computes with
    in_optimizer: Tensor
    values: int


def fsdp2_parameters() -> dict[int, Sharded]:
    """By the id of either form: a module holds one or the other, depending on the moment."""
    found = {}
    for parameter in fsdp2_states():
        sharded = parameter.sharded_param
        whole = (
            getattr(parameter, "_unsharded_param", sharded) if sharded.requires_grad else sharded
        )
        found[id(sharded)] = found[id(whole)] = Sharded([], whole, sharded, sharded.numel())
    return found


def fsdp1_parameters(model: nn.Module) -> dict[int, list[Sharded]]:
    """For the id of each flat parameter, the parameters that were flattened into it."""
    if "torch.distributed.fsdp" not in sys.modules:
        return {}
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    found: dict[int, list[Sharded]] = {}
    for module in prefixes:
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is None:
            continue
        shared = [(s.prim_module, s.prim_param_name, s) for s in flat._shared_param_infos]
        found[id(flat)] = members = []
        for index, info in enumerate(flat._param_infos):
            view: Any
            if flat._params is None:
                held, view = flat, getattr(info.module, info.param_name, None)
            else:
                held, view = flat._params[index], flat._tensors[index]
            if not held.requires_grad or not _has_history(view):
                view = held  # frozen, or its forward never ran
            ties = [s for *first, s in shared if first == [info.module, info.param_name]]
            names = [prefixes[i.module] + i.param_name for i in (info, *ties)]
            members.append(Sharded(names, view, held, flat._numels[index]))
    return found


def _has_history(view: Any) -> bool:
    try:
        return view is not None and view.grad_fn is not None
    except RuntimeError:  # the flat parameter has changed since
        return False


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def reshard(model: nn.Module) -> None:
    """FSDP keeps the root's parameters whole until a backward pass, which an audit never runs."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        handle = vars(module).get("_handle")
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
        elif hasattr(handle, "flat_param"):
            is_sharded = getattr(handle, "uses_sharded_strategy", True)
            fsdp._runtime_utils._reshard(module, handle, free_unsharded_flat_param=is_sharded)
