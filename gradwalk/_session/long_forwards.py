"""Look in on a program that builds graphs for long without a backward pass, as in validation."""

from __future__ import annotations

from collections.abc import Callable

from gradwalk._checks.check import is_later_look
from gradwalk._extension.load import C
from gradwalk._trace import RollingTrace

_FIRST_NODES = 8
#: Of a trace that a call of eval() opens while the watch rests.
_MOST_OPS = 50_000


class LongForwards:
    """It calls `look` with the trace after 8 nodes, then after 12 more, 18 more and so on.

    A pass or a step begins the count again and leaves the distance as it is, so a loop's own
    forward passes are soon too short. The 1st, 2nd, 3rd, 4th, 6th, 8th eval() and so on reset it.
    """

    def __init__(self, look: Callable[[C.Recorder], None]) -> None:
        self._look, self._nodes = look, _FIRST_NODES
        self._evals, self._has_heard = 0, False  # the latter, of one since the last pass or step
        self._own: RollingTrace | None = None

    def begin(self, recorder: C.Recorder | None) -> None:
        """With the watch's trace, or with None if that rests."""
        self._has_heard = False
        if self._own:
            self._own.__exit__()
            self._own = None
        if recorder:
            self._look_later(recorder)

    def on_eval(self, recorder: C.Recorder | None) -> None:
        if self._has_heard:
            return
        self._evals, self._has_heard = self._evals + 1, True
        if is_later_look(self._evals):
            if recorder is None:
                self._own = RollingTrace(_MOST_OPS, is_shared=False, starts_again=False)
                self._own.set_checking(C.Checking.NOTHING)
                recorder = self._own.__enter__().recorder
            self._nodes = _FIRST_NODES
            self._look_later(recorder)

    def _look_later(self, recorder: C.Recorder) -> None:
        def callback() -> None:
            self._nodes += self._nodes // 2
            self._look(recorder)
            self._look_later(recorder)

        recorder.call_after(self._nodes, callback)
