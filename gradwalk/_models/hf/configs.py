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
    """Read the config from a file, a folder or the Hub, or raise CannotRun with the reason."""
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
            source = model
            if is_local:
                source = str(path.parent if path.name == "config.json" else path)
                stored = path.read_bytes()
                settings = json.loads(stored)  # Unlike transformers, it accepts a byte-order mark.
                if not isinstance(settings, dict) or "model_type" not in settings:
                    raise CannotRun(f'{path} is not a model\'s config: it has no "model_type".')
                if not isinstance(settings.get("architectures") or [], list):
                    raise CannotRun(f'"architectures" in {path} is no list. Put it in brackets.')
                # Load a clean copy, unless the model's own code is needed from beside the original.
                if not (trust_remote_code and "auto_map" in settings):
                    Path(folder, "config.json").write_text(json.dumps(settings))
                    source = folder
            return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except CannotRun:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotRun(needs_trust(model)) from error
        if "does not recognize this architecture" in str(error):
            match = re.search(r"model type `([^`]*)`", str(error))
            model_type = match[1] if match else "?"
            raise CannotRun(
                f"transformers knows no model type {model_type!r}. Check {model}, or "
                "upgrade transformers."
            ) from error
        if is_local:
            raise CannotRun(f"{path} is a broken config. ({first_line(error)})") from error
        raise CannotRun(
            f"{model!r} is no file or folder, and could not be had from the Hub. Check the name "
            f"and your access. ({first_line(error)})"
        ) from error


def needs_trust(model: str) -> str:
    """Return the message that asks for --trust-remote-code."""
    return f"{model} comes with code of its own. If you trust it, pass --trust-remote-code."


def parts(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the config and all those inside it, each after the attribute path that leads to it."""
    yield path, config
    for name, value in vars(config).items():
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from parts(value, f"{path}.{name}")


class Settings:
    """A view of the settings for one modality, such as text or vision.

    It searches the parts of the config whose path matches `pattern` first, and then the rest.
    """

    def __init__(self, config: Any, pattern: str) -> None:
        ranked = sorted(parts(config), key=lambda part: not re.search(pattern, part[0]))
        self._configs = [part for _, part in ranked]

    def all(self, *names: str) -> list[Any]:
        """Return every value other than None that is set under these names, in search order."""
        values = (getattr(config, name, None) for config in self._configs for name in names)
        return [value for value in values if value is not None]

    def get(self, *names: str, default: Any = None) -> Any:
        """Return the first value that is set under any of these names, or else `default`."""
        return next(iter(self.all(*names)), default)

    def size(self, *names: str, default: int) -> int:
        """Return the first positive integer that is set under these names, or else `default`.

        For a setting that is a pair of sides, the first side counts.
        """
        for value in self.all(*names):
            if isinstance(value, list | tuple) and value:
                value = value[0]
            if isinstance(value, int) and value > 0:
                return value
        return default


def set_for_training(config: Any) -> list[str]:
    """Change the settings that would hinder an audit, and return notes for the report."""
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
    """A model class, with notes for the report on how it was chosen."""

    cls: Any
    notes: tuple[str, ...] = ()


def choose(config: Any, task: str | None, trusted: bool, head: str | None = None) -> Choice:
    """Choose the class for `task`, or else for an adapter's `head`, or else the config's own.

    If the config names no class, take the likeliest head that its model type has.
    """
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
        if named in (None, choice.cls.__name__):
            return choice
        return Choice(choice.cls, (*choice.notes, reason))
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
    """Return the class of this name, from the model's own code if trusted or from transformers."""
    import transformers

    references = [r for r in _remote_classes(config).values() if r.rpartition(".")[2] == name]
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
    """Return the class for the first of these auto classes that supports the config, or None."""
    import transformers

    for head in heads:
        reference = _remote_classes(config).get(head)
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


def _remote_classes(config: Any) -> dict[str, str]:
    """Return references to the model classes that come with the config, by their auto class."""
    entries = (getattr(config, "auto_map", None) or {}).items()
    return {auto: reference for auto, reference in entries if auto.startswith("AutoModel")}


def _imported(config: Any, reference: str) -> Any:
    """Import a class from the code that comes with the model."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        return get_class_from_dynamic_module(reference, config.name_or_path)
    except Exception as error:
        raise CannotRun(
            f'{reference} could not be imported. Check the config\'s "auto_map". '
            f"({first_line(error)})"
        ) from error


def _not_run(cls: type, reference: str) -> str:
    """Return a note that transformers' class was audited, and not the model's own code."""
    return (
        f"This is transformers' own {cls.__name__}, not the {reference} that comes with the "
        "model. To audit that, pass --trust-remote-code."
    )
