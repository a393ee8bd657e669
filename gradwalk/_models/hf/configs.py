"""Read a Hugging Face config, and find the class that it stands for."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradwalk._debug.report.names import CannotRun, first_line

_PLAIN_ATTENTION = (None, "eager", "sdpa")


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
                if not isinstance(settings.get("architectures") or [], list):
                    raise CannotRun(f'"architectures" in {path} is no list. Put it in brackets.')
                if not (trust_remote_code and "auto_map" in settings):  # that code lies beside it
                    Path(folder, "config.json").write_text(json.dumps(settings))
                    source = folder
            return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except CannotRun:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotRun(needs_trust(model)) from error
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


def needs_trust(model: str) -> str:
    return f"{model} comes with code of its own. If you trust it, pass --trust-remote-code."


def parts(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The config and all those inside it, each with the attributes that lead to it."""
    yield path, config
    for name, value in vars(config).items():
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from parts(value, f"{path}.{name}")


class Settings:
    """The settings for one modality: those of the parts that `pattern` finds, and then the rest."""

    def __init__(self, config: Any, pattern: str) -> None:
        ranked = sorted(parts(config), key=lambda part: not re.search(pattern, part[0]))
        self._configs = [part for _, part in ranked]

    def all(self, *names: str) -> list[Any]:
        values = (getattr(config, name, None) for config in self._configs for name in names)
        return [value for value in values if value is not None]

    def get(self, *names: str, default: Any = None) -> Any:
        return next(iter(self.all(*names)), default)

    def size(self, *names: str, default: int) -> int:
        """The first positive setting. Of a pair of sides, that is the first."""
        values = (v[0] if isinstance(v, list | tuple) and v else v for v in self.all(*names))
        return next((v for v in values if isinstance(v, int) and v > 0), default)


def set_for_training(config: Any) -> list[str]:
    """Change the settings that would only get in the way. Returns notes for the report."""
    kernels = {part._attn_implementation for _, part in parts(config)}.difference(_PLAIN_ATTENTION)
    for _, part in parts(config):
        part.return_dict = True
        if part._attn_implementation in kernels:
            part._attn_implementation = None
        for name in vars(part):
            if re.search("layer_?drop$", name):  # it skips layers at random, which look unused
                setattr(part, name, 0.0)
            elif name == "use_cache":
                part.use_cache = False
    return [
        f"The config asks for {kernel}, which needs a GPU, so the default attention was used."
        for kernel in sorted(kernels)
    ]


TASK_HEADS = {
    "seq2seq-lm": ("AutoModelForSeq2SeqLM",),
    "masked-lm": ("AutoModelForMaskedLM",),
    "causal-lm": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "image-classification": ("AutoModelForImageClassification",),
}

#: For a config that names no class. Heads that use the whole model come before those that use a
#: part, as a causal head uses only the decoder of a speech model.
_LIKELIEST = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMaskedLM",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForZeroShotImageClassification",
    "AutoModelForImageClassification",
    "AutoModelForCTC",
    "AutoModelForObjectDetection",
    "AutoModel",
)


class Choice(NamedTuple):
    cls: Any
    notes: tuple[str, ...] = ()


def choose(config: Any, task: str | None, trusted: bool, head: str | None = None) -> Choice:
    """The class for `task`, or else for an adapter's `head`, or else the one that is named."""
    named = next(iter(config.architectures or ()), None)
    if task:
        choice = _first_head(config, TASK_HEADS[task], trusted)
        if choice is None:
            raise CannotRun(
                f"a {config.model_type} model has no {task} head. Leave --task out, or pick "
                "another."
            )
        return choice
    # A vision-language model is adapted under the causal task too, and keeps its own class.
    is_own_head = head == "AutoModelForCausalLM" and str(named).endswith("Generation")
    if head and not is_own_head and (choice := _first_head(config, (head,), trusted)):
        reason = f"The adapter's task calls for {choice.cls.__name__}, in place of {named}."
        return Choice(
            choice.cls, choice.notes + (reason,) * (named not in (None, choice.cls.__name__))
        )
    if named:
        return _named(config, named, trusted)
    first = ("AutoModelForCausalLM",) if getattr(config, "is_decoder", False) else ()
    choice = _first_head(config, first + _LIKELIEST, trusted)
    if choice is None:
        raise CannotRun(
            f'the config of this {config.model_type} model names no class. Add "architectures" to '
            "it, or pass FILE.py:FUNCTION."
        )
    reason = f'The config has no "architectures", so {choice.cls.__name__} was chosen.'
    return Choice(choice.cls, (*choice.notes, reason))


def _named(config: Any, name: str, trusted: bool) -> Choice:
    import transformers

    references = [r for r in _own_code(config).values() if r.rpartition(".")[2] == name]
    if references and trusted:
        return Choice(_imported(config, references[0]))
    cls = getattr(transformers, name, None)
    if not isinstance(cls, type) or not hasattr(cls, "config_class"):
        if references:
            raise CannotRun(needs_trust(name))
        raise CannotRun(
            f"the config names {name}, and transformers has no such model. Upgrade transformers, "
            "pass --task to audit another class, or pass FILE.py:FUNCTION."
        )
    return Choice(cls, tuple(_not_run(cls, reference) for reference in references[:1]))


def _first_head(config: Any, heads: tuple[str, ...], trusted: bool) -> Choice | None:
    import transformers

    for head in heads:
        reference = _own_code(config).get(head)
        if reference and trusted:
            return Choice(_imported(config, reference))
        mapping = getattr(transformers, head)._model_mapping
        if type(config) in mapping:
            found = mapping[type(config)]
            found = found if isinstance(found, tuple) else (found,)
            cls = next((c for c in found if c.__name__ in (config.architectures or ())), found[0])
            return Choice(cls, (_not_run(cls, reference),) if reference else ())
        if reference:
            raise CannotRun(needs_trust(reference.rpartition(".")[2]))
    return None


def _own_code(config: Any) -> dict[str, str]:
    entries = (getattr(config, "auto_map", None) or {}).items()
    return {auto: reference for auto, reference in entries if auto.startswith("AutoModel")}


def _imported(config: Any, reference: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        return get_class_from_dynamic_module(reference, config.name_or_path)
    except Exception as error:
        raise CannotRun(
            f'{reference} could not be imported. Check the config\'s "auto_map". '
            f"({first_line(error)})"
        ) from error


def _not_run(cls: type, reference: str) -> str:
    return (
        f"This is transformers' own {cls.__name__}, not the {reference} that comes with the "
        "model. To audit that, pass --trust-remote-code."
    )
