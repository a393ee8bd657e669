"""Keep gradwalk's hooks from harming the program that calls them."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from gradwalk._debug.report.names import IS_DEBUGGED
from gradwalk._debug.torch_ import frames
from gradwalk._debug.trace import paused
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import C


class Guard:
    """Runs hooks one at a time, and only in the process that made the guard.

    No trace, profiler, compiler or tensor subclass sees what a hook does. An exception in a hook
    goes to `on_fault`, and not to the program.
    """

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault, self._process, self._lock = on_fault, os.getpid(), threading.RLock()
        self._depth = 0
        self.is_idle = False  # hooks do nothing any more

    @property
    def is_nested(self) -> bool:
        """Whether the running hook was called from inside another one."""
        return self._depth > 1

    @property
    def is_off(self) -> bool:
        """Whether hooks do nothing, because the watch has ended or this is a forked child."""
        return self.is_idle or os.getpid() != self._process

    @uncompiled
    def __call__(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run a hook and return its result. Return None if hooks are off, or if it fails."""
        if self.is_idle or os.getpid() != self._process:
            return None
        if IS_DEBUGGED:
            with paused():
                return self._run(action, args)
        return C.call_unseen(self._run, action, args)

    def even_if_idle(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run `action` like a hook, even when hooks are off, for example to judge a log."""
        return C.call_unseen(self._run, action, args)

    def _run(self, action: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        with self._lock, torch._C.DisableTorchFunction():
            self._depth += 1
            try:
                return action(*args)
            except Exception as error:
                if _is_from_signal_handler(error):
                    raise
                if IS_DEBUGGED:
                    traceback.print_exc()
                self._on_fault(error)
                return None
            finally:
                self._depth -= 1


def _is_from_signal_handler(error: Exception) -> bool:
    """Return whether one of the program's signal handlers raised `error`.

    A handler runs wherever the main thread is, which may be inside a hook. It can be recognised
    because it is given the frame that it interrupts, so one of its arguments is its caller's frame.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        arguments = list(frames.variables(frame).values())[: frame.f_code.co_argcount + 1]
        given: list[object] = []
        for argument in arguments:
            if type(argument) is tuple:  # it may be *args
                given.extend(argument)
            else:
                given.append(argument)
        if any(each is frame.f_back for each in given if each is not None):
            return True
    return False
