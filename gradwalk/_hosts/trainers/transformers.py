"""The callback for transformers' Trainer."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

import transformers

from gradwalk._debug.report.report import Report
from gradwalk._debug.torch_ import frames
from gradwalk._hosts.trainers.watching import WatchingCallback


class TrainerCallback(WatchingCallback, transformers.TrainerCallback):  # type: ignore[misc]
    """Watch `trainer.train()`, and add the norms to what it logs every `logging_steps`.

    It takes the keyword options of `gradwalk.watch`. The result is `.report`.
    """

    @property
    def report(self) -> Report:
        """The findings on the last training run, or on the one that is under way."""
        # No callback is told when train() raises, so the watch may have been left open.
        if self._is_open and not any(self in own.callback_handler.callbacks for own in _trainers()):
            self._end(RuntimeError("train() has raised, of which no callback is told"))
        return super().report

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any
    ) -> None:
        """Start watching the wrapped model, and move this callback ahead of the loggers."""
        for trainer in (own for own in _trainers() if own.state is state):
            handler, model = trainer.callback_handler, trainer.model_wrapped
            handler.callbacks = sorted(handler.callbacks, key=self._place_of)
        self._begin(model, state.global_step)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any
    ) -> None:
        """Add the last step's norms to a training log."""
        if "loss" in logs:  # An evaluation's logs have no such key.
            values = self._take_values()
            logs.update(values)
            state.log_history[-1].update(values)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end()

    def _place_of(self, callback: object) -> int:
        """Return the key by which the trainer's callbacks are sorted.

        The loggers must come after this callback, to get its values. The console need not.
        """
        early = (
            transformers.DefaultFlowCallback,
            transformers.ProgressCallback,
            transformers.PrinterCallback,
        )
        if isinstance(callback, early):
            return 0
        return 1 if callback is self else 2


def _trainers() -> Iterator[Any]:
    """Yield the trainers that are in `train()` on any thread.

    They are found on the stacks, since a callback is not given its trainer.
    """
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_name == "train":
                owner = frames.variables(frame).get("self")
                if isinstance(owner, transformers.Trainer):
                    yield owner
