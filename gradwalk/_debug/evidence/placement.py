"""Tell whether this rank holds all of a weight, a shard or a replica, and read it safely.

An op on a DTensor or another subclass may start a collective, and one rank alone must never do
that. So gradwalk computes only on what `local_values` gives.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._walk.load import C
from gradwalk._walk.parameters import fsdp2_states, is_flat_parameter, is_flattened


def local_values(tensor: object) -> Tensor | None:
    """Return the floats that this process holds of a tensor, as a plain tensor with no history.

    Return None if they cannot be read harmlessly.
    """
    share = share_of(tensor) if isinstance(tensor, Tensor) else None
    values = C.local_values(tensor if share is None else share)
    return None if values is None else values.detach()


def accumulated_gradient(tensor: object) -> Tensor | None:
    """Return a leaf's .grad, or its `main_grad` if it has one, as it does under Megatron."""
    if not (isinstance(tensor, Tensor) and tensor.is_leaf):
        return None
    main_grad = C.attributes_of(tensor).get("main_grad")
    return main_grad if isinstance(main_grad, Tensor) else tensor.grad


def is_dtensor(tensor: object) -> bool:
    """Return whether this is a DTensor, without importing torch.distributed.tensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def replicas_of(dtensor: Any) -> tuple[int, ...]:
    """Return the ranks that should hold the same values of a DTensor as this one does."""
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    pairs = zip(dtensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in pairs)
    return tuple(mesh.mesh[index].flatten().tolist())


def is_partial_sum(tensor: Any) -> bool:
    """Return whether the values of several ranks have yet to be added up."""
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def is_part_of_its_gradient(tensor: Any) -> bool:
    """Return whether this rank holds a shard of a DTensor, and more than that of its .grad."""
    if not (is_dtensor(tensor) and is_dtensor(tensor.grad)):
        return False
    return bool(tensor._local_tensor.shape != tensor.grad._local_tensor.shape)


def is_plain_shard(tensor: Tensor, model: nn.Module) -> bool:
    """Return whether this is one rank's shard, though ops take it for a whole tensor."""
    if not (is_flattened(tensor) or is_flat_parameter(tensor)):
        return False
    handles = (vars(module).get("_handle") for module in model.modules())
    return any(getattr(handle, "uses_sharded_strategy", False) for handle in handles)


class Sharded(NamedTuple):
    """A parameter under FSDP, where the graph and the optimizer use different tensors."""

    names: list[str]
    in_graph: Tensor  # what the forward pass computes with
    in_optimizer: Tensor
    values: int
    in_flat: tuple[Tensor, int] | None = None  # under FSDP1, its flat parameter and its index there


def fsdp2_parameters() -> dict[int, Sharded]:
    """Return every FSDP2 parameter, under the id of each form that it takes.

    A module holds the sharded or the whole form, depending on the moment.
    """
    found = {}
    for parameter in fsdp2_states():
        sharded = parameter.sharded_param
        whole = sharded
        if sharded.requires_grad:
            whole = getattr(parameter, "_unsharded_param", sharded)
        found[id(sharded)] = found[id(whole)] = Sharded([], whole, sharded, sharded.numel())
        # Between the passes, reshard_after_forward=N gives the module a third form.
        between = getattr(parameter, "_sharded_post_forward_param", None)
        if between is not None:
            found[id(between)] = found[id(sharded)]
    return found


def fsdp1_parameters(model: nn.Module) -> dict[int, list[Sharded]]:
    """Return the parameters that FSDP1 flattened into each flat parameter, by that one's id."""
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
                view = held  # it is frozen, or its forward never ran
            ties = [s for *first, s in shared if first == [info.module, info.param_name]]
            names = [prefixes[i.module] + i.param_name for i in (info, *ties)]
            members.append(Sharded(names, view, held, flat._numels[index], (flat, index)))
    return found


def _has_history(view: Any) -> bool:
    """Return whether a view of a flat parameter exists and still has a valid grad_fn."""
    try:
        return view is not None and view.grad_fn is not None
    except RuntimeError:  # the flat parameter has changed since
        return False


#: Each of DeepSpeed's optimizer wrappers lists the model's parameters under one of these names.
_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")


def size_of(tensor: Tensor) -> int:
    """Return the number of elements, counting the whole parameter if ZeRO-3 has split it."""
    size: int = vars(tensor).get("ds_numel") or tensor.numel()
    return size


def share_of(tensor: Tensor) -> Tensor | None:
    """Return this rank's part of a parameter under ZeRO-3, or None for any other tensor."""
    return vars(tensor).get("ds_tensor")


def trained_by(module: nn.Module) -> tuple[Optimizer, list[Tensor]] | None:
    """Return a DeepSpeed engine's inner optimizer, and the parameters that it trains.

    That optimizer steps master copies of those parameters. Return None if the module is not an
    engine that keeps masters.
    """
    engines = sys.modules.get("deepspeed.runtime.engine")
    if engines is None or not isinstance(module, engines.DeepSpeedEngine):
        return None
    wrapper = C.attributes_of(module.optimizer)
    groups = next((wrapper[name] for name in _GROUPS if name in wrapper), None)
    if groups is None or not isinstance(wrapper.get("optimizer"), Optimizer):
        return None
    return wrapper["optimizer"], [parameter for group in groups for parameter in group]
