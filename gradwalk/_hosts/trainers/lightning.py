"""The callback for Lightning."""

import sys
from typing import TYPE_CHECKING, Any

from gradwalk._hosts.trainers.watching import WatchingCallback

# Lightning comes as two packages, and a trainer takes only the callbacks of its own.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class LightningCallback(WatchingCallback, Callback):
    """Watch `trainer.fit()`, and give the norms to its loggers every `log_every_n_steps`.

    It takes the keyword options of `gradwalk.watch`. The result is `.report`.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start watching the trainer's model."""
        self._begin(trainer.model, _steps_of(trainer))

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Give the last step's norms to the loggers, if this is a step that Lightning logs."""
        values, step, every = self._take_values(), _steps_of(trainer), trainer.log_every_n_steps
        if values and every and (step + 1) % every == 0:
            for logger in trainer.loggers:
                logger.log_metrics(values, step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)


def _steps_of(trainer: Any) -> int:
    """Return the step that Lightning logs by. Its `global_step` counts each optimizer apart."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
