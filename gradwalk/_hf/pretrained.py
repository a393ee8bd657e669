"""From a Hugging Face config to a model in training mode."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from gradwalk._hf import adapters, classes, configs, quantization
from gradwalk._report.errors import CannotRun, first_line


class Plan(NamedTuple):
    config: Any
    task: str | None = None
    lora: str | None = None
    checkpointing: bool = False
    weights: str | None = None  # where to load them from
    trust_remote_code: bool = False
    adapter: adapters.Adapter | None = None
    dtype: torch.dtype | None = None


def quieten() -> None:
    import transformers

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def build(
    plan: Plan, note: Callable[[str], None] = lambda words: None, quantize: bool = False
) -> nn.Module:
    """`note` is told where the model differs from what the config says.

    With `quantize`, a model on the meta device follows its quantization_config.
    """
    config = copy.deepcopy(plan.config)
    scheme = quantization.take_scheme(config) if quantize and not plan.weights else None
    if plan.adapter and plan.adapter.architecture:
        config.architectures = [plan.adapter.architecture]
    head = plan.adapter.head if plan.adapter else None
    cls, notes = classes.choose(config, plan.task, plan.trust_remote_code, head)
    for words in (*notes, *configs.set_for_training(config)):
        note(words)
    try:
        # A class for one tower takes that tower's part of the config.
        own = (part for _, part in configs.parts(config) if type(part) is cls.config_class)
        model: Any = _instance(cls, next(own, config), plan)
        model.train()
        if plan.checkpointing:
            model.gradient_checkpointing_enable()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotRun(configs.needs_trust("the model")) from error
        raise CannotRun(
            f"{cls.__name__} could not be {'loaded' if plan.weights else 'built from its config'}. "
            f"({first_line(error)})"
        ) from error
    if scheme:
        note(quantization.apply(scheme, model))
    if plan.adapter:
        model = adapters.with_adapter(model, plan.adapter, bool(plan.weights)).train()
    if plan.lora:
        model = adapters.with_lora(model, plan.lora)
    return model  # type: ignore[no-any-return]


def _instance(cls: Any, config: Any, plan: Plan) -> Any:
    if plan.weights:
        is_file = os.path.isfile(plan.weights)
        source = os.path.dirname(plan.weights) or "." if is_file else plan.weights
        return cls.from_pretrained(source, config=config, dtype=plan.dtype or "auto")
    dtype = plan.dtype or torch.bfloat16  # some kernels for experts take no other
    for _, part in configs.parts(config):
        part.dtype = dtype
    with torch.device("meta"):
        model = cls._from_config(config, dtype=dtype)
    # The old constructor `torch.Tensor(size)` ignores the default device.
    is_mixed = not all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    return model.to("meta") if is_mixed else model


def unwrapped(model: Any) -> Any:
    """The model without peft's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
