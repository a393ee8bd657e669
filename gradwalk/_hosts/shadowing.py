"""Keep gradwalk's imports apart from a program's modules of the same name, such as random.py."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

#: gradwalk's modules that a module of the program's hides.
_ours: dict[str, ModuleType] = {}


def _hidden_names() -> set[str]:
    """The standard modules that a file beside the program would be imported in the place of."""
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
    keys = [key for key in sys.modules if key.partition(".")[0] in names]
    return {key: sys.modules.pop(key) for key in keys}


def make_way() -> None:
    """Call once sys.path is the program's, and before it runs."""
    _ours.update(_take_out(_hidden_names()))


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Inside, an import finds the standard module, whatever the program has of that name."""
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
