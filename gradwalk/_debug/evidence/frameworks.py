"""Process groups, and where DDP, FSDP, DeepSpeed and pipelines keep a weight."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwalk._debug.torch_ import frames
from gradwalk._walk.load import C
from gradwalk._walk.parameters import fsdp2_states


class World(NamedTuple):
    """This process's place in the default process group, and the key-value store behind that."""

    rank: int
    size: int
    store: Any


def world() -> World | None:
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    if distributed.get_backend() == "fake":  # its other ranks do not exist
        return None
    store = distributed.distributed_c10d._get_default_store()
    return World(distributed.get_rank(), distributed.get_world_size(), store)


def check_group(group: object) -> None:
    distributed = torch.distributed
    if group is not None and not (
        distributed.is_available() and isinstance(group, distributed.ProcessGroup)
    ):
        raise TypeError(
            f"process_group is of type {type(group).__name__}. Pass a group that this rank is in, "
            "such as torch.distributed.group.WORLD, or None."
        )


def from_all_ranks(on_this_rank: Callable[[], str], group: Any) -> dict[int, str]:
    """A rank that fails still takes part, so that the others raise and do not hang."""
    distributed, failure, sent = torch.distributed, None, ""
    try:
        sent = on_this_rank()
    except Exception as error:
        failure = error
    received: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(received, (distributed.get_rank(), sent, repr(failure)), group)
    if failure is not None:
        raise failure
    for rank, text, error_text in received:
        if not text:
            raise RuntimeError(f"The audit failed on rank {rank}: {error_text}")
    return {rank: text for rank, text, _ in received}


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def averaged_by(ddp: DistributedDataParallel) -> set[int]:
    """The ids of the parameters whose gradients it waits for."""
    named = ddp.module.named_parameters()
    return {id(p) for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}


def raised_by_ddp(frame: FrameType) -> bool:
    """For the innermost frame of a traceback. Libraries reword DDP's error, but do not move it."""
    return frame.f_globals.get("__name__") == DistributedDataParallel.__module__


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


#: Each of its wrappers of an optimizer lists the model's own parameters under one of these.
_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")


def size_of(tensor: Tensor) -> int:
    size: int = vars(tensor).get("ds_numel") or tensor.numel()
    return size


def share_of(tensor: Tensor) -> Tensor | None:
    """This rank's part of a parameter under ZeRO-3."""
    return vars(tensor).get("ds_tensor")


def trained_by(module: nn.Module) -> tuple[Optimizer, list[Tensor]] | None:
    """For an engine that keeps masters: the optimizer that steps, and what those stand for."""
    engines = sys.modules.get("deepspeed.runtime.engine")
    if engines is None or not isinstance(module, engines.DeepSpeedEngine):
        return None
    wrapper = C.attributes_of(module.optimizer)
    groups = next((wrapper[name] for name in _GROUPS if name in wrapper), None)
    if groups is None or not isinstance(wrapper.get("optimizer"), Optimizer):
        return None
    return wrapper["optimizer"], [parameter for group in groups for parameter in group]


_STAGE = "torch.distributed.pipelining.stage"


def stage_classes() -> tuple[type, ...]:
    module = sys.modules.get(_STAGE)
    return (module._PipelineStageBase,) if module else ()


def inputs_of_stage() -> list[Tensor]:
    """In a stage's backward pass, the leaves that stand for the last stage's outputs."""
    own = (f for f in frames.stack() if f.f_globals.get("__name__") == _STAGE)
    given = (each for frame in own for each in frames.variables(frame).get("input_values", ()))
    return [each for each in given if isinstance(each, Tensor)]


def is_running_backward() -> bool:
    """A zero-bubble schedule asks autograd.grad first about a stage's inputs alone."""
    names = (frame.f_globals.get("__name__") for frame in frames.stack()) if stage_classes() else ()
    return "torch.distributed.pipelining._backward" in names


def is_inferring_shapes() -> bool:
    """Before its first step, a stage runs on memory that nothing has written."""
    codes = (frame.f_code for frame in frames.stack()) if stage_classes() else ()
    return any("inference" in code.co_name and "pipelining" in code.co_filename for code in codes)


def passes_tensors(recorder: C.Recorder) -> bool:
    return recorder.has_run("send") or recorder.has_run("recv_")
