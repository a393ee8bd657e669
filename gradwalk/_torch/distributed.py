"""FSDP, DDP and the process group's store."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwalk._torch.hooks import wrapped


class Sharded(NamedTuple):
    """A parameter under FSDP."""

    names: list[str]
    in_graph: Tensor  # what the forward pass computes with
    in_optimizer: Tensor
    values: int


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
        tensor.requires_grad
        for tensor in tensors
        if isinstance(tensor, Tensor)
        and (id(tensor) in managed or is_flattened(tensor) or hasattr(tensor, "_is_flat_param"))
    )


def is_flattened(tensor: object) -> bool:
    """Whether FSDP1 has copied it into a flat parameter."""
    return getattr(tensor, "_fsdp_flattened", False) and not hasattr(tensor, "_is_flat_param")


def fsdp2_parameters() -> dict[int, Sharded]:
    """By the id of either form: a module holds one or the other, depending on the moment."""
    found = {}
    for parameter in _fsdp2_parameters():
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
            fsdp._runtime_utils._reshard(module, handle, free_unsharded_flat_param=True)


_bypassing: list[int] = []  # threads
_bypass = contextlib.ExitStack()
_bypass_lock = threading.Lock()


@contextlib.contextmanager
def ddp_bypassed() -> Iterator[None]:
    """On this thread, DDP only calls its module: it neither talks nor waits for a backward pass."""
    with _bypass_lock:
        if not _bypassing:
            _bypass.enter_context(wrapped(DistributedDataParallel, "forward", _ddp_forward))
        _bypassing.append(threading.get_ident())
    try:
        yield
    finally:
        with _bypass_lock:
            _bypassing.remove(threading.get_ident())
            if not _bypassing:
                _bypass.close()


def _ddp_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() not in _bypassing:
        return original(ddp, *args, **kwargs)
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return ddp.module(*args, **kwargs)


def is_static_graph_sink(sink: Any) -> bool:
    return bool(getattr(sink.ddp_weakref(), "static_graph", False))


def default_store() -> Any:
    """The key-value store behind the default process group, or None."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    return distributed.distributed_c10d._get_default_store()
