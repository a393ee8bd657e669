"""Read a Hugging Face config, and look settings up in it."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradwalk._report.errors import CannotRun, first_line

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
