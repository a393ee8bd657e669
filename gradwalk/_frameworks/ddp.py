"""DDP keeps a replica of each parameter on each rank of its group."""

from __future__ import annotations

from types import FrameType

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def averaged_by(ddp: DistributedDataParallel) -> set[int]:
    """The ids of the parameters whose gradients it waits for."""
    named = ddp.module.named_parameters()
    return {id(p) for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}


def raised_by_ddp(frame: FrameType) -> bool:
    """For the innermost frame of a traceback. Libraries reword DDP's error, but do not move it."""
    return frame.f_globals.get("__name__") == DistributedDataParallel.__module__
