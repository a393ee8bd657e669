"""Ask what process groups, DDP, FSDP and pipelines are doing. See also placement.py."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwalk._debug.torch_ import frames
from gradwalk._walk.load import C

#: The most bytes to store under one key. torch's TCP store drops the connection at 8 MiB.
LARGEST_VALUE = 1 << 20


class World(NamedTuple):
    """This process's place in the default process group, and the key-value store behind that."""

    rank: int
    size: int
    store: Any


def world() -> World | None:
    """Return this process's place in the default process group, or None with no real group."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    if distributed.get_backend() == "fake":  # its other ranks do not exist
        return None
    store = distributed.distributed_c10d._get_default_store()
    return World(distributed.get_rank(), distributed.get_world_size(), store)


def check_group(group: object) -> None:
    """Raise TypeError unless `group` is a process group or None."""
    distributed = torch.distributed
    if group is not None and not (
        distributed.is_available() and isinstance(group, distributed.ProcessGroup)
    ):
        raise TypeError(
            f"process_group is of type {type(group).__name__}. Pass a group that this rank is in, "
            "such as torch.distributed.group.WORLD, or None."
        )


def from_all_ranks(on_this_rank: Callable[[], str], group: Any) -> dict[int, str]:
    """Call `on_this_rank` on every rank of the group, and return the texts by rank.

    A rank that fails still takes part in the gather, so that the others raise and do not hang.
    """
    distributed = torch.distributed
    failure, sent = None, ""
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
    """Return the DDP wrappers in the model, including the model itself if it is one."""
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def averaged_by(ddp: DistributedDataParallel) -> set[int]:
    """Return the ids of the trainable parameters whose gradients this DDP should average."""
    named = ddp.module.named_parameters()
    return {id(p) for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}


def raised_by_ddp(frame: FrameType) -> bool:
    """Return whether the innermost frame of a traceback is in DDP's own module.

    Libraries reword DDP's error, but do not change where it is raised.
    """
    return frame.f_globals.get("__name__") == DistributedDataParallel.__module__


def is_from_collective(error: BaseException) -> bool:
    """Return whether the error was raised in one of torch.distributed's collective calls."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    home = stack[-1].f_globals.get("__name__") if stack else ""
    return home in ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


def averages_too_few(ddp: DistributedDataParallel) -> bool:
    """Return whether some parameters have become trainable since this DDP was built."""
    settings = ddp._get_ddp_logging_data() if ddp.logger is not None else {}
    return len(averaged_by(ddp)) > int(settings.get("num_parameter_tensors", sys.maxsize))


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    """Return whether the module is a FullyShardedDataParallel, without importing FSDP."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def reshard(model: nn.Module) -> None:
    """Make FSDP shard the model's parameters again after a forward pass.

    FSDP keeps the root's parameters whole until a backward pass, which an audit never runs.
    """
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if not fsdp:
        return
    for module in model.modules():
        handle = vars(module).get("_handle")
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
        elif hasattr(handle, "flat_param"):
            is_sharded = getattr(handle, "uses_sharded_strategy", True)
            fsdp._runtime_utils._reshard(module, handle, free_unsharded_flat_param=is_sharded)


_STAGE = "torch.distributed.pipelining.stage"


def stage_classes() -> tuple[type, ...]:
    """Return the base class of pipeline stages, or () if pipelining has not been imported."""
    module = sys.modules.get(_STAGE)
    return (module._PipelineStageBase,) if module else ()


def inputs_of_stage() -> list[Tensor]:
    """Return the leaves that stand for the previous stage's outputs, during a backward pass."""
    own = (f for f in frames.stack() if f.f_globals.get("__name__") == _STAGE)
    given = (each for frame in own for each in frames.variables(frame).get("input_values", ()))
    return [each for each in given if isinstance(each, Tensor)]


def is_running_backward() -> bool:
    """Return whether the caller is inside the backward pass of a pipeline stage.

    That may not look like training: a zero-bubble schedule first asks autograd.grad about the
    stage's inputs alone.
    """
    if not stage_classes():
        return False
    names = (frame.f_globals.get("__name__") for frame in frames.stack())
    return "torch.distributed.pipelining._backward" in names


def is_inferring_shapes() -> bool:
    """Return whether a pipeline stage is running only to learn the shapes of its tensors.

    It does so before its first step, on memory that nothing has written.
    """
    if not stage_classes():
        return False
    codes = (frame.f_code for frame in frames.stack())
    return any("inference" in code.co_name and "pipelining" in code.co_filename for code in codes)


def passes_tensors(recorder: C.Recorder) -> bool:
    """Return whether the trace has seen a tensor sent to another rank, or received from one."""
    return recorder.has_run("send") or recorder.has_run("recv_")
