"""Replace a function for a while, and put it back."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradwalk._torch.compiler import never_compile

_retired: dict[object, object] = {}


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(original, ...)` in the place of an attribute."""
    original, active = getattr(owner, name), True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    never_compile(wrapper.__code__, around.__code__)
    setattr(owner, name, functools.update_wrapper(wrapper, original))
    try:
        yield
    finally:
        active = False
        _retired[wrapper] = original
        # Another wrapper may have been put around it since; the last to end takes them all off.
        while (outermost := getattr(owner, name)) in _retired:
            setattr(owner, name, _retired.pop(outermost))


class Shared:
    """A patch that several users need at once. It is in place from the first until the last."""

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._patch, self._users = patch, 0
        self._undo = contextlib.ExitStack()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._patch())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
