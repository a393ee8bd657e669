"""What a model's forward takes, and the tensors that a made-up batch is put together from."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradwalk._debug.report.names import CannotRun
from gradwalk._models.hf.configs import Settings
from gradwalk._models.hf.pretrained import unwrapped

Arguments = dict[str, Any]


def arguments_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the function's parameters by name, without *args and **kwargs."""
    every = inspect.signature(function).parameters.items()
    return {name: p for name, p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


class Form:
    """A model as its config and the signature of its forward describe it."""

    def __init__(self, model: nn.Module, rows: int | None) -> None:
        self.model = unwrapped(model)
        self.name: str = type(self.model).__name__
        self.config = self.model.config
        self.arguments = arguments_of(self.model.forward)
        self.text = Settings(self.config, "text|language|llm|decoder")
        self.vision = Settings(self.config, "vision|visual|image|backbone|vq")
        self.audio = Settings(self.config, "audio|speech|sound|encoder")
        weights = [p for p in self.model.parameters() if p.is_floating_point()]
        if not weights:
            raise CannotRun(f"{self.name} has no floating-point parameter, so nothing can train.")
        self.device = weights[0].device
        self.dtype = max(weights, key=Tensor.numel).dtype
        # An expert that is a module of its own is unused unless some token goes to it.
        expert_lists = (
            module for name, module in self.model.named_modules() if name.endswith("experts")
        )
        self.experts = max((len(list(module.children())) for module in expert_lists), default=0)
        # Batch norm and contrastive losses need two samples. Language models have neither.
        is_language_model = self.takes("input_ids") and not self.takes("return_loss")
        self.rows = rows or (1 if is_language_model else 2)

    def takes(self, *names: str) -> bool:
        """Return whether forward has an argument of any of these names."""
        return any(name in self.arguments for name in names)

    def needs(self, name: str) -> bool:
        """Return whether forward has an argument of this name with no default."""
        return name in self.arguments and self.arguments[name].default is inspect.Parameter.empty

    def taken(self, **candidates: Any) -> Arguments:
        """Return those of the candidates that forward has an argument for."""
        return {name: value for name, value in candidates.items() if name in self.arguments}

    def does(self, *tasks: str) -> bool:
        """Return whether the name of the model's class, or of its first base, has any such task.

        transformers names a class after its task, as in `...ForTokenClassification`.
        """
        return any(task in cls.__name__ for cls in type(self.model).__mro__[:2] for task in tasks)

    def noise(self, *shape: int) -> Tensor:
        """Return floats in the model's dtype: random ones, or a constant on the meta device."""
        if self.device.type == "meta":  # Use known values, since a blank image counts as padding.
            return self.full(0.5, *shape, dtype=self.dtype)
        return torch.rand(shape, dtype=self.dtype, device=self.device)

    def full(self, value: float, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        """Return a tensor that is filled with `value`, on the model's device."""
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Return the data as a tensor on the model's device."""
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def each_row(self, data: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Return a batch in which every sample is `data`."""
        return self.tensor([data] * self.rows, dtype)
