"""DeepSpeed steps flat masters, and under ZeRO-3 a parameter is empty between its uses."""

from __future__ import annotations

import sys

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._extension.load import C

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
