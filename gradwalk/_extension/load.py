"""The extension, loaded on first use. `C` stands in for the module `gradwalk._C`."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from gradwalk._extension import build, recipe

__all__ = ["C", "extension"]

_loading = threading.Lock()


def extension() -> ModuleType:
    """The binary for this torch: the one compiled at install time if it fits, else the cache's."""
    with _loading:
        return _load()


@functools.cache
def _load() -> ModuleType:
    if os.name != "posix":
        raise build.BuildError("gradwalk needs Linux or macOS; on Windows, run it under WSL.")
    key, package = recipe.key(), Path(__file__).parent.parent
    with contextlib.suppress(OSError, ImportError):
        if (package / recipe.KEY_FILE).read_text() == key:
            binary = package / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
            return build.import_binary("gradwalk._C", binary)
    return build.load("gradwalk._C", key, recipe.sources(), recipe.FLAGS)


class _Lazy:
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # doctest, inspect and the like probe every global
            raise AttributeError(name)
        value = getattr(extension(), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    from gradwalk import _C as C
else:
    C = _Lazy()
