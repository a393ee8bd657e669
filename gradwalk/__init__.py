"""Find out whether a gradient will arrive and, if not, which line cut it.

PYTEST_DONT_REWRITE: without this marker, pytest warns that the plugin was already imported.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "Cause",
    "Finding",
    "Group",
    "HiddenGraphWarning",
    "History",
    "Memory",
    "Place",
    "Report",
    "Step",
    "Trace",
    "audit",
    "benchmark",
    "compare",
    "explain",
    "leaves",
    "memory",
    "path",
    "reachable",
    "stats",
    "testing",
    "trace",
    "watch",
]


def load_ipython_extension(ipython: object) -> None:
    """Add the `%%gradwalk` cell magic. IPython calls this for `%load_ext gradwalk`."""
    from gradwalk._hosts.ipython import magic

    magic.register(ipython)


if TYPE_CHECKING:
    from gradwalk import testing
    from gradwalk._debug.audit import audit
    from gradwalk._debug.compare.compare import compare
    from gradwalk._debug.explain import explain
    from gradwalk._debug.memory import memory
    from gradwalk._debug.report.finding import Cause, Finding, Group, Place
    from gradwalk._debug.report.history import History
    from gradwalk._debug.report.memory import Memory
    from gradwalk._debug.report.report import Report
    from gradwalk._debug.trace import Trace, trace
    from gradwalk._debug.watch import watch
    from gradwalk._walk.benchmark import benchmark
    from gradwalk._walk.queries import HiddenGraphWarning, Step, leaves, path, reachable, stats
else:
    # Names are loaded on first use, so that `gradwalk run` does not import torch before the program
    # has set the environment variables that torch reads.
    _NAMES_BY_MODULE = {
        "_walk.queries": ("HiddenGraphWarning", "Step", "leaves", "path", "reachable", "stats"),
        "_walk.benchmark": ("benchmark",),
        "_debug.report.finding": ("Cause", "Finding", "Group", "Place"),
        "_debug.report.history": ("History",),
        "_debug.report.memory": ("Memory",),
        "_debug.report.report": ("Report",),
        "_debug.compare.compare": ("compare",),
        "_debug.trace": ("Trace", "trace"),
        "_debug.audit": ("audit",),
        "_debug.explain": ("explain",),
        "_debug.memory": ("memory",),
        "_debug.watch": ("watch",),
    }

    def __getattr__(name: str) -> object:
        """Import a public name on its first use."""
        if name in ("callbacks", "testing"):
            return importlib.import_module(f"gradwalk.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"gradwalk.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gradwalk' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
