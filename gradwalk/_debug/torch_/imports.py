"""Act once a module has been imported, without importing it. Nothing here imports torch."""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` as soon as the module has been imported, or now if it already has.

    Return a function that cancels the wait.
    """
    if name in sys.modules:
        action()
        return lambda: None
    finder = _ImportWatcher(name, action)
    sys.meta_path.insert(0, finder)
    return finder.cancel


class _ImportWatcher:
    """An entry of sys.meta_path that calls an action once, after one module has been executed."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Get the module's spec from the later finders, and make its loader call the action."""
        if name != self._name or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self._action()

            spec.loader.exec_module = exec_module
        return spec
