"""Report on SIGTERM, and then let it do what it would have done.

Our handler stays in place, and the `signal` module is made to show and set the program's own.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

#: A process whose main thread hangs, as in a collective, dies this long after the signal.
_SECONDS_OF_GRACE = 10


class Sigterm:
    """A SIGTERM handler that calls `report`, and then does what the program asked for.

    `report` is told whether the process is about to end.
    """

    def __init__(self, report: Callable[[bool], None]) -> None:
        self._report, self._process = report, os.getpid()
        self._set, self._theirs = _signal.signal, _signal.getsignal(signal.SIGTERM)
        self._get = _signal.getsignal
        self._limit: Callable[[int], None] | None = None
        # None stands for a handler that C code has set, and that Python could not call.
        if threading.current_thread() is threading.main_thread() and self._theirs is not None:
            _signal.signal, _signal.getsignal = self._set_theirs, self._get_theirs
            self._arm()
            os.register_at_fork(after_in_child=self._leave)

    def limit_with(self, limit: Callable[[int], None]) -> None:
        """Use `limit` to make the process die soon after SIGTERM, even if its main thread hangs.

        This applies only while the program has no handler of its own. See limit_sigterm in _C.pyi.
        """
        self._limit = limit
        if self._theirs == _signal.SIG_DFL:
            limit(_SECONDS_OF_GRACE)

    def _arm(self) -> None:
        """Install our handler, unless the program ignores SIGTERM."""
        self._set(signal.SIGTERM, self._theirs if self._theirs == _signal.SIG_IGN else self._handle)
        if self._limit:
            self.limit_with(self._limit)

    def _leave(self) -> None:
        """Restore the `signal` module and the program's handler, in a forked child."""
        if self._process:
            self._process = 0
            _signal.signal, _signal.getsignal = self._set, self._get
            self._set(signal.SIGTERM, self._theirs)

    def _set_theirs(self, number: int, handler: Any) -> Any:
        """Stand in for `signal.signal`: remember a SIGTERM handler, but keep ours installed."""
        before = self._set(number, handler)  # This raises as it would without gradwalk.
        if number == signal.SIGTERM:
            before, self._theirs = self._theirs, handler
            self._arm()
        return before

    def _get_theirs(self, number: int) -> Any:
        """Stand in for `signal.getsignal`: return the program's handler, and never ours."""
        return self._theirs if number == signal.SIGTERM else self._get(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Report, and then call the program's handler or take the default action."""
        theirs = self._theirs
        with contextlib.suppress(Exception):
            self._report(not callable(theirs))
        if callable(theirs):
            theirs(number, frame)
        else:
            self._set(number, theirs)
            signal.raise_signal(number)
