"""Keep gradwalk's imports apart from a program's modules of the same name, such as random.py."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

#: The standard modules that gradwalk has imported and that the program's own modules hide.
_ours: dict[str, ModuleType] = {}


def _hidden_names() -> set[str]:
    """Return the names of the standard modules that files beside the program would hide."""
    folder = sys.path[0] or os.curdir
    try:
        files = os.listdir(folder)
    except OSError:
        return set()
    names = {file.removesuffix(".py") for file in files if file.endswith(".py")}
    names |= {file for file in files if os.path.isfile(os.path.join(folder, file, "__init__.py"))}
    # What Python loaded before any program could start is never looked for on the path.
    loaded = list(sys.modules)
    at_start = loaded[: loaded.index("site") + 1] if "site" in loaded else ()
    if os.path.samefile(folder, os.path.dirname(os.__file__)):
        return set()
    return (names & sys.stdlib_module_names) - {*at_start, *sys.builtin_module_names}


def _take_out(names: set[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from sys.modules, and return them."""
    keys = [key for key in sys.modules if key.partition(".")[0] in names]
    return {key: sys.modules.pop(key) for key in keys}


def make_way() -> None:
    """Unload the standard modules that the program hides, so that it can import its own.

    Call this once sys.path is the program's, and before the program runs.
    """
    _ours.update(_take_out(_hidden_names()))


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Make imports in the block find standard modules, even those that the program hides."""
    names = _hidden_names()
    if not names:
        yield
        return
    theirs, folder = _take_out(names), sys.path.pop(0)
    sys.modules.update(_ours)
    try:
        yield
    finally:
        _ours.update(_take_out(names))
        sys.modules.update(theirs)
        sys.path.insert(0, folder)
