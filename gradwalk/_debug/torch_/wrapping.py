"""Replace a function for a while, and put it back."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from gradwalk._walk.compiler import never_compile, uncompiled
from gradwalk._walk.load import C

#: The wrappers whose blocks have ended but which may still be in place, by their functions.
_retired: dict[object, _Wrapper] = {}


class _Wrapper:
    """A replacement for a function, which calls `around` if that is set, or else the original.

    It is kept after use, to make the next trace quicker to open.
    """

    def __init__(self, original: Any) -> None:
        self.original = original
        self.around: Callable[..., Any] | None = None
        self.around_code: CodeType | None = None  # already hidden from the compiler

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            around = self.around
            return around(original, *args, **kwargs) if around else original(*args, **kwargs)

        never_compile(wrapper.__code__)
        self.function = functools.update_wrapper(wrapper, original)


#: The wrappers that have been taken off and can be used again, by owner and attribute name.
_spare: dict[tuple[object, str], _Wrapper] = {}


class wrapped:
    """Call `around(original, ...)` in the place of an attribute, for one `with` block."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._place, self._around = (owner, name), around

    def __enter__(self) -> None:
        original, wrapper = getattr(*self._place), _spare.pop(self._place, None)
        if wrapper is None or wrapper.original is not original:
            wrapper = _Wrapper(original)
        if wrapper.around_code is not self._around.__code__:
            wrapper.around_code = self._around.__code__
            never_compile(wrapper.around_code)
        self._wrapper, wrapper.around = wrapper, self._around
        setattr(*self._place, wrapper.function)

    def __exit__(self, *exception: object) -> None:
        owner, name = self._place
        self._wrapper.around = None
        _retired[self._wrapper.function] = self._wrapper
        # Another wrapper may have been put around it since; the last to end takes them all off.
        while (outermost := getattr(owner, name)) in _retired:
            wrapper = _spare[self._place] = _retired.pop(outermost)
            setattr(owner, name, wrapper.original)


class Shared:
    """A patch that several users need at once.

    It is applied when the first one enters, and undone when the last one exits.
    """

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._patch, self._users = patch, 0
        self._undo = contextlib.ExitStack()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        """Make a new lock. After a fork, a thread that no longer exists may hold the old one."""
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


class Listeners:
    """An event that a patch announces. The patch is in place while there is a listener.

    To listen during a block, write `with event(listener):`.
    """

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self.listeners: list[Callable[..., Any]] = []
        self._patch = Shared(patch)

    @contextlib.contextmanager
    def __call__(self, listener: Callable[..., Any]) -> Iterator[None]:
        with self._patch:
            self.listeners.append(listener)
            try:
                yield
            finally:
                self.listeners.remove(listener)

    @uncompiled
    def tell(self, *arguments: object) -> None:
        """Call every listener with these arguments."""
        for listener in list(self.listeners):
            listener(*arguments)


class AfterCalls(Listeners):
    """An event that fires after each call of a method, with the method's `self`.

    Unlike `wrapped`, it puts no Python frame between the caller and the method. Such a frame would
    change the line that a warning points to.
    """

    def __init__(self, owner: type, name: str) -> None:
        super().__init__(functools.partial(self._patched, owner, name))

    @contextlib.contextmanager
    def _patched(self, owner: type, name: str) -> Iterator[None]:
        """Replace the method during the block with one that tells the listeners after each call."""
        original = getattr(owner, name)
        ours = functools.partial(C.call_then, original, self.tell)
        setattr(owner, name, C.as_method(functools.update_wrapper(ours, original)))
        yield
        if getattr(owner, name) is ours:  # otherwise it stays inside someone else's patch
            setattr(owner, name, original)
