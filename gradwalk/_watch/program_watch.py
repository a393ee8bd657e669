"""The watch on code that was not written for it: a program, a test or a cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gradwalk._causes.findings import Draft, Ignore
from gradwalk._evidence.faults import Fault
from gradwalk._report.content import Content
from gradwalk._torch import patches
from gradwalk._torch.patches import BackwardCall
from gradwalk._trace import paused
from gradwalk._watch import crash, summary
from gradwalk._watch.watcher import Watch

if TYPE_CHECKING:
    from typing_extensions import Self


class ProgramWatch(Watch):
    """It finds the models and optimizers itself, and explains the error that the code dies of."""

    def __init__(self, steps: int | None, ignore: Ignore) -> None:
        super().__init__(None, None, steps, ignore)
        self._crash: Content | None = None  # of an error that no backward pass has followed

    def __enter__(self) -> Self:
        super().__enter__()
        self._listening.enter_context(patches.around_backward(self._listen_always))
        return self

    def _listen_always(self, call: BackwardCall) -> Callable[[BaseException | None], None] | None:
        """What catches an error may reword it or drop it, so this goes on while the watch rests."""
        return None if self._is_awake else self._listen_for_error(call)

    def _after_success(self) -> None:
        super()._after_success()
        self._crash = None

    def _diagnose(self, call: BackwardCall, error: BaseException, foreseen: list[Fault]) -> None:
        super()._diagnose(call, error, foreseen)
        if self._checks.raised:
            self._crash = Draft(failures=self._checks.raised).finish()
        else:
            self._crash = crash.of_engine_error(error, call, self._program, self._recorder)

    def _conclude(self, error: BaseException | None, has_died: bool) -> None:
        """The code is over, by `error` if there is one. The hooks stay, and do nothing."""
        with self._lock, paused():
            try:
                if error is not None and self._crash is None:
                    last_pass = summary.of_last_pass(self._history, self._program)
                    self._crash = crash.of_ddp_error(error, last_pass if self._is_awake else None)
                self._guarded(self._checks.finish)(has_died)
            finally:
                self._end()
