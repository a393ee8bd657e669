"""Build a model in training mode from a Hugging Face config, with any PEFT adapter."""

from __future__ import annotations

import copy
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from gradwalk._debug.report.names import CannotRun, first_line
from gradwalk._models.hf import configs, quantization


class Plan(NamedTuple):
    """Everything that decides how a model is built from its config."""

    config: Any
    task: str | None = None
    lora: str | None = None
    checkpointing: bool = False
    weights: str | None = None  # where to load them from
    trust_remote_code: bool = False
    adapter: Adapter | None = None
    dtype: torch.dtype | None = None


def quieten() -> None:
    """Silence the logs and progress bars of transformers and the Hub."""
    import transformers

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def build(
    plan: Plan, note: Callable[[str], None] = lambda words: None, quantize: bool = False
) -> nn.Module:
    """Build the model that the plan describes, in training mode.

    `note` is told where the model differs from what the config says.

    With `quantize`, a model on the meta device follows its quantization_config.
    """
    config = copy.deepcopy(plan.config)
    scheme = quantization.take_scheme(config) if quantize and not plan.weights else None
    if plan.adapter and plan.adapter.architecture:
        config.architectures = [plan.adapter.architecture]
    head = plan.adapter.head if plan.adapter else None
    cls, notes = configs.choose(config, plan.task, plan.trust_remote_code, head)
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
        action = "loaded" if plan.weights else "built from its config"
        raise CannotRun(f"{cls.__name__} could not be {action}. ({first_line(error)})") from error
    if scheme:
        note(quantization.apply(scheme, model))
        if scheme.name.startswith("bitsandbytes") and (plan.adapter or plan.lora):
            note(quantization.count_rest_in_float32(model))
    if plan.adapter:
        model = with_adapter(model, plan.adapter, bool(plan.weights)).train()
    if plan.lora:
        model = with_lora(model, plan.lora)
    return model  # type: ignore[no-any-return]


def _instance(cls: Any, config: Any, plan: Plan) -> Any:
    """Load the model with its weights if the plan has some, or else make it on the meta device."""
    if plan.weights:
        source = plan.weights
        if os.path.isfile(source):
            source = os.path.dirname(source) or "."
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
    """Return the model without peft's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


_ADAPTER_CONFIG = "adapter_config.json"

#: An adapter may put another head on its base model than the one that the base was saved with.
_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Adapter(NamedTuple):
    """A saved PEFT adapter, and the base model that it belongs on."""

    folder: str
    base: str
    head: str | None  # the auto class of its task
    architecture: str | None  # what peft records in place of a task


def find(model: str, moved_base: str | None = None) -> Adapter | None:
    """Return the adapter whose folder or config file is `model`, or None if it is neither."""
    path = Path(model) if Path(model).name == _ADAPTER_CONFIG else Path(model, _ADAPTER_CONFIG)
    if not path.is_file():
        return None
    try:
        settings = json.loads(path.read_bytes())
        base, task = settings.get("base_model_name_or_path"), settings.get("task_type")
        architecture = (settings.get("auto_mapping") or {}).get("base_model_class")
    except (ValueError, AttributeError) as error:
        raise CannotRun(f"{path} is a broken config. ({first_line(error)})") from error
    if moved_base:
        base = moved_base
    elif (path.parent / "config.json").is_file():
        base = str(path.parent)
    elif not base:
        raise CannotRun(
            f'{path} names no base model. Set its "base_model_name_or_path", or pass --base.'
        )
    elif not os.path.exists(base) and (path.parent / base).exists():
        base = str(path.parent / base)
    return Adapter(str(path.parent), base, _HEADS.get(task), architecture)


def with_adapter(model: nn.Module, adapter: Adapter, weights: bool) -> nn.Module:
    """Put a trainable adapter on the model. With `weights`, load its saved weights too."""
    import peft

    try:
        if weights:
            return peft.PeftModel.from_pretrained(model, adapter.folder, is_trainable=True)  # type: ignore[no-any-return]
        config: Any = peft.PeftConfig.from_pretrained(adapter.folder)
        config.inference_mode = False  # peft saves every adapter as frozen
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # PiSSA and the like would read the base's weights
        with next(model.parameters()).device:
            return peft.get_peft_model(model, config)  # type: ignore[no-any-return]
    except Exception as error:
        raise CannotRun(
            f"the adapter in {adapter.folder} could not be put on {adapter.base}. Check its "
            f"{_ADAPTER_CONFIG}. ({first_line(error)})"
        ) from error


def usual_targets(model: Any) -> str:
    """Return the modules to which peft adds LoRA by default, joined by commas."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    return ",".join(defaults.get(model.config.model_type, ["all-linear"]))


def with_lora(model: nn.Module, targets: str) -> nn.Module:
    """Add LoRA to the modules in `targets`, which is "all-linear" or names joined by commas."""
    import peft

    names = targets if targets == "all-linear" else [name.strip() for name in targets.split(",")]
    layers = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) > 1
    }
    paths = [f".{name}" for name, _ in model.named_modules()]
    if isinstance(names, list):
        for name in names:
            if not any(path.endswith(f".{name}") for path in paths):
                available = ", ".join(sorted(layers)[:20])
                raise CannotRun(f"--lora: the model has no module {name!r}. It has {available}.")
    try:
        with next(model.parameters()).device:
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=names))  # type: ignore[no-any-return]
    except Exception as error:
        raise CannotRun(f"--lora {targets} could not be applied. ({first_line(error)})") from error
