"""From a Hugging Face config to a model in training mode."""

from __future__ import annotations

import copy
import inspect
import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from gradwalk._report.errors import CannotRun, first_line

_AUTO_CLASSES = {
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "masked-lm": "AutoModelForMaskedLM",
    "causal-lm": "AutoModelForCausalLM",
    "image-classification": "AutoModelForImageClassification",
}


class Plan(NamedTuple):
    config: Any
    task: str
    lora: str | None = None
    checkpointing: bool = False
    weights: str | None = None  # where to load them from
    trust_remote_code: bool = False
    dtype: torch.dtype = torch.bfloat16  # on meta; some kernels for experts take no other


def quieten() -> None:
    import transformers

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def load_config(model: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    is_local = path.is_file()
    if not is_local and (
        os.path.isdir(model) or model.endswith(".json") or model.startswith((".", "/", "~"))
    ):
        raise CannotRun(
            f"there is no file {path}. Pass a config.json, its folder, or a name on the Hub."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = str(path.parent if path.name == "config.json" else path) if is_local else model
            if is_local:
                stored = path.read_bytes()
                settings = json.loads(stored)  # knows byte-order marks, as transformers does not
                if not isinstance(settings, dict) or "model_type" not in settings:
                    raise CannotRun(f'{path} is not a model\'s config: it has no "model_type".')
                if not (trust_remote_code and "auto_map" in settings):  # that code lies beside it
                    Path(folder, "config.json").write_text(json.dumps(settings))
                    source = folder
            return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except CannotRun:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotRun(_needs_trust(model)) from error
        if "does not recognize this architecture" in str(error):
            kind = re.findall(r"model type `([^`]*)`", str(error))
            raise CannotRun(
                f"transformers knows no model type {(kind or ['?'])[0]!r}. Check {model}, or "
                "upgrade transformers."
            ) from error
        if is_local:
            raise CannotRun(f"{path} is a broken config. ({first_line(error)})") from error
        raise CannotRun(
            f"{model!r} is no file or folder, and could not be had from the Hub. Check the name "
            f"and your access. ({first_line(error)})"
        ) from error


def _needs_trust(model: str) -> str:
    return f"{model} comes with code of its own. If you trust it, pass --trust-remote-code."


def _auto_class(config: Any, task: str) -> Any:
    import transformers

    names = [_AUTO_CLASSES[task], *(["AutoModelForImageTextToText"] if task == "causal-lm" else [])]
    for name in names:
        auto = getattr(transformers, name)
        if type(config) in auto._model_mapping or name in getattr(config, "auto_map", ()):
            return auto
    return None


def task_of(config: Any) -> str:
    """The task whose model the config names; else the likeliest that it supports."""
    autos = {task: auto for task in _AUTO_CLASSES if (auto := _auto_class(config, task))}
    for task, auto in autos.items():
        kinds = auto._model_mapping.get(type(config), ())
        names = [kind.__name__ for kind in (kinds if isinstance(kinds, tuple) else [kinds])]
        if set(names) & set(config.architectures or ()):
            return task
    if getattr(config, "is_decoder", False) and "causal-lm" in autos:
        return "causal-lm"
    # Of a model such as Whisper, the causal head would be the decoder alone.
    is_half = getattr(config, "is_encoder_decoder", False) and list(autos) == ["causal-lm"]
    if not autos or is_half:
        raise CannotRun(
            f"a {config.model_type} model is none of {', '.join(_AUTO_CLASSES)}. "
            "Call gradwalk.audit() in Python, with a batch of your own."
        )
    return next(iter(autos))


def build(plan: Plan) -> nn.Module:
    auto = _auto_class(plan.config, plan.task)
    if auto is None:
        raise CannotRun(
            f"a {plan.config.model_type} model has no {plan.task} head. Leave --task out, or pick "
            "another."
        )
    config = copy.deepcopy(plan.config)
    _keep_every_layer(config)
    options = {"trust_remote_code": plan.trust_remote_code}
    try:
        if plan.weights:
            source = (
                os.path.dirname(plan.weights) or "."
                if os.path.isfile(plan.weights)
                else plan.weights
            )
            model = auto.from_pretrained(source, config=config, **options)
        else:
            with torch.device("meta"):
                model = auto.from_config(config, dtype=plan.dtype, **options)
        model.train()
        if plan.checkpointing:
            model.gradient_checkpointing_enable()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotRun(_needs_trust("the model")) from error
        raise CannotRun(
            f"the model could not be {'loaded' if plan.weights else 'built from its config'}. "
            f"({first_line(error)})"
        ) from error
    return _with_lora(model, plan.lora) if plan.lora else model


def _keep_every_layer(config: Any) -> None:
    """LayerDrop skips layers at random, which would show as unused."""
    for name, value in vars(config).items():
        if name.endswith("layerdrop"):
            setattr(config, name, 0.0)
        elif hasattr(value, "model_type"):
            _keep_every_layer(value)


def _with_lora(model: nn.Module, targets: str) -> nn.Module:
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


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(_unwrapped(model).forward).parameters


def class_name(model: nn.Module) -> str:
    return type(_unwrapped(model)).__name__
