"""Find out whether a gradient will arrive and, if not, which line cut it."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "HiddenGraphWarning",
    "Step",
    "benchmark",
    "leaves",
    "path",
    "reachable",
    "stats",
]

if TYPE_CHECKING:
    from gradwalk._benchmark import benchmark
    from gradwalk._queries import HiddenGraphWarning, Step, leaves, path, reachable, stats
else:
    # Loaded on first use, so that `gradwalk run` does not import torch before the program has set
    # the environment variables that torch reads.
    _HOMES = {
        "HiddenGraphWarning": "_queries",
        "Step": "_queries",
        "benchmark": "_benchmark",
        "leaves": "_queries",
        "path": "_queries",
        "reachable": "_queries",
        "stats": "_queries",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradwalk' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"gradwalk.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
