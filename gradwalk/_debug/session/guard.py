"""Keep a hook of gradwalk's from hurting the program that calls it."""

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
    """Hooks run one at a time, and only in the process that made this.

    No trace, profiler, compiler or tensor subclass hears of them. Their faults go to `on_fault`.
    """

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault, self._process, self._lock = on_fault, os.getpid(), threading.RLock()
        self._depth = 0
        self.is_idle = False  # hooks do nothing any more

    @property
    def is_nested(self) -> bool:
        """For a hook: whether another is running below it."""
        return self._depth > 1

    @property
    def is_off(self) -> bool:
        """Whether hooks do nothing, because the watch has ended or this is a forked child."""
        return self.is_idle or os.getpid() != self._process

    @uncompiled
    def __call__(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run a hook."""
        if self.is_idle or os.getpid() != self._process:
            return None
        if IS_DEBUGGED:
            with paused():
                return self._run(action, args)
        return C.call_unseen(self._run, action, args)

    def even_if_idle(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run something other than a hook, such as the judging of a log."""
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
    """A handler runs wherever the main thread is, and is given the frame that it interrupts."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        arguments = list(frames.variables(frame).values())[: frame.f_code.co_argcount + 1]
        given = [x for each in arguments for x in (each if type(each) is tuple else (each,))]
        if any(each is frame.f_back for each in given if each is not None):
            return True
    return False
