"""Get gradwalk into the Python processes that a program starts.

Each of those runs this at start-up, so it imports next to nothing until torch has been imported.
"""

import os
import sys
from collections.abc import Callable

from gradwalk._debug.torch_.imports import after_import

_FOLDER, _ROOT, _PREFIX = "GRADWALK_RUN_FOLDER", "GRADWALK_RUN_ROOT", "GRADWALK_RUN_PREFIX"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")

_cancels: list[Callable[[], None]] = []


def lead(folder: str) -> None:
    """Make this process the root of a run, and those that it starts its children."""
    for cancel in _cancels:  # There are some if this process was started under another run.
        cancel()
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != _STARTUP]
    os.environ.update({_FOLDER: folder, _ROOT: str(os.getpid()), _PREFIX: sys.prefix})
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])


def follow() -> None:
    """Arrange for this process to join the run as a child, once it has imported torch."""
    folder = os.environ[_FOLDER]
    if os.environ.get(_ROOT) == str(os.getpid()) and sys.argv[0] not in ("", "-c"):
        _take_over(folder)

    def join() -> None:
        from gradwalk._hosts import shadowing

        with shadowing.own_imports():
            from gradwalk._hosts.run.process import join_as_child

        join_as_child(folder)

    _cancels.append(after_import("torch", join))


def _take_over(folder: str) -> None:
    """Replace this process with a new `gradwalk run` of the same program.

    This is for a root that has replaced itself by exec, after which nothing would report.
    """
    import json
    import shutil

    with open(os.path.join(folder, "options.json"), encoding="utf-8") as file:
        flags = json.load(file)["flags"]
    shutil.rmtree(folder, ignore_errors=True)
    del os.environ[_ROOT]
    # What is before the program's own arguments is the interpreter's flags, and then its name.
    *options, program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    target = [program]
    if sys.argv[0] == "-m":
        target = ["-m", program.removeprefix("-m")]
        if options[-1:] == ["-m"]:
            options = options[:-1]
    command = [sys.executable, *options, "-m", "gradwalk", "run", *flags, *target, *sys.argv[1:]]
    os.execv(sys.executable, command)
