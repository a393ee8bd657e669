"""A made-up batch for a Hugging Face model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gradwalk._models.pretrained import Plan, takes

_TOKENS = 32


def made_up_batch(plan: Plan, model: nn.Module, with_mask: bool) -> tuple[dict[str, Tensor], str]:
    """The arguments for one training step, and a description of them."""
    first = next(model.parameters())
    if plan.task == "image-classification":
        labels = torch.zeros(2, dtype=torch.long)
        batch = {"pixel_values": _images(plan.config).to(first.dtype), "labels": labels}
    else:
        ids = _token_ids(plan.config)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if with_mask and takes(model, "attention_mask"):  # else some look for padding in the ids
            batch["attention_mask"] = torch.ones_like(ids)
        if plan.task != "causal-lm" and getattr(plan.config, "is_encoder_decoder", False):
            batch["decoder_input_ids"] = ids.clone()
    if not takes(model, "labels"):
        del batch["labels"]
    described = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())
    return {name: tensor.to(first.device) for name, tensor in batch.items()}, described


def _images(config: Any) -> Tensor:
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    sides = size if isinstance(size, list | tuple) else (size, size)
    return torch.rand(2, getattr(vision, "num_channels", 3), *sides)


def _token_ids(config: Any) -> Tensor:
    """One row of ids, none of which is a special token."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or 0
    length = min(_TOKENS, positions // 2) if positions > 1 else _TOKENS  # some skip the first few
    settings = (*vars(config).items(), *vars(text).items())
    special = {value for name, value in settings if "token" in name and isinstance(value, int)}
    vocabulary = range(min(getattr(text, "vocab_size", 256), 256))
    ordinary = [token for token in vocabulary if token not in special] or [0]
    return torch.tensor([[ordinary[-1 - i % len(ordinary)] for i in range(length)]])
