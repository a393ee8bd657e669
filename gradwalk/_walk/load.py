"""The binaries, each loaded on first use. `W` stands in for the walker, and `C` for the tracer."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from gradwalk._walk import build, recipe

__all__ = ["C", "W", "extension"]

_loading = threading.Lock()


def extension() -> list[ModuleType]:
    """Load and return both binaries. The queries need only the walker; all else needs both."""
    return [binary(recipe.WALKER), binary(recipe.TRACER)]


def binary(which: recipe.Binary) -> ModuleType:
    """Load and return the build of a binary that fits this torch.

    That is the one compiled at install time if it fits. Otherwise it is the cache's, which is
    compiled first if need be.
    """
    with _loading:
        return _load(which)


@functools.cache
def _load(which: recipe.Binary) -> ModuleType:
    if os.name != "posix":
        raise build.BuildError("gradwalk does not run on Windows itself. Run it under WSL.")
    key = recipe.key(which.folder)
    file = which.module.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX")
    installed = Path(__file__).parents[2] / file
    with contextlib.suppress(OSError, ImportError):
        if recipe.key_file(installed).read_text() == key:
            return build.import_binary(which.module, installed)
    return build.load(which.module, key, which.sources(), recipe.FLAGS, which.title)


def _lazy(which: recipe.Binary) -> object:
    """Return a stand-in for a binary, which loads it when an attribute is first read."""

    class Lazy:
        """Fetches each attribute from the binary once, and then keeps it."""

        def __getattr__(self, name: str) -> object:
            if name.startswith("_"):  # doctest, inspect and the like probe every global
                raise AttributeError(name)
            value = getattr(binary(which), name)
            setattr(self, name, value)
            return value

    return Lazy()


if TYPE_CHECKING:
    from gradwalk import _C as C
    from gradwalk._walk import _walker as W
else:
    W, C = _lazy(recipe.WALKER), _lazy(recipe.TRACER)
