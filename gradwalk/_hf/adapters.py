"""PEFT adapters: one that was saved, or LoRA on the modules that the user names."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from gradwalk._report.errors import CannotRun, first_line

_FILE = "adapter_config.json"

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
    folder: str
    base: str
    head: str | None  # the auto class of its task
    architecture: str | None  # what peft records in place of a task


def find(model: str, moved_base: str | None = None) -> Adapter | None:
    """The adapter that `model` is the folder or the config of."""
    path = Path(model) if Path(model).name == _FILE else Path(model, _FILE)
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
            f"{_FILE}. ({first_line(error)})"
        ) from error


def usual_targets(model: Any) -> str:
    """The modules to which peft adds LoRA by default."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    return ",".join(defaults.get(model.config.model_type, ["all-linear"]))


def with_lora(model: nn.Module, targets: str) -> nn.Module:
    import peft

    names = targets if targets == "all-linear" else [name.strip() for name in targets.split(",")]
    layers = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) > 1
    }
    paths = [f".{name}" for name, _ in model.named_modules()]
    for name in names if isinstance(names, list) else ():
        if not any(path.endswith(f".{name}") for path in paths):
            raise CannotRun(
                f"--lora: the model has no module {name!r}. It has "
                f"{', '.join(sorted(layers)[:20])}."
            )
    try:
        with next(model.parameters()).device:
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=names))  # type: ignore[no-any-return]
    except Exception as error:
        raise CannotRun(f"--lora {targets} could not be applied. ({first_line(error)})") from error
