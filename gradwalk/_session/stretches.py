"""Look in on a program that builds graphs for long without a backward pass, as in validation."""

from __future__ import annotations

from collections.abc import Callable

from gradwalk._extension.load import C
from gradwalk._trace import RollingTrace

_FIRST_NODES = 8
#: While the watch rests, a call of eval() opens a trace this often, and for so many ops.
_MOST_TRACES, _MOST_OPS = 3, 50_000


class Stretches:
    """It calls `look` with the trace after 8 nodes, then after 12 more, 18 more and so on.

    A pass or a step begins the count again and leaves the distance as it is, so a loop's own
    forward passes are soon too short.
    """

    def __init__(self, look: Callable[[C.Recorder], None]) -> None:
        self._look, self._nodes, self._traces = look, _FIRST_NODES, 0
        self._own: RollingTrace | None = None

    def begin(self, recorder: C.Recorder | None) -> None:
        """With the watch's trace, or with None if that rests."""
        if self._own:
            self._own.__exit__()
            self._own = None
        if recorder:
            self._set_alarm(recorder)

    def begin_with_own_trace(self) -> None:
        if not self._own and self._traces < _MOST_TRACES:
            self._traces += 1
            self._own = RollingTrace(_MOST_OPS, is_shared=False, starts_again=False)
            self._own.set_checking(C.Checking.NOTHING)
            self._set_alarm(self._own.__enter__().recorder)

    def _set_alarm(self, recorder: C.Recorder) -> None:
        def ring() -> None:
            self._nodes += self._nodes // 2
            self._look(recorder)
            self._set_alarm(recorder)

        recorder.set_alarm(self._nodes, ring)
