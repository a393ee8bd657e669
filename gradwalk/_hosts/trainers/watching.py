"""What the callbacks of all trainers have in common: a watch that lasts for one training run."""

import dataclasses
import sys
from typing import Any

from torch import nn

from gradwalk._debug.evidence import frameworks
from gradwalk._debug.report.finding import Group
from gradwalk._debug.report.report import Report
from gradwalk._debug.watch import Watch, watch
from gradwalk._hosts import output


class WatchingCallback:
    """The base of the callbacks, which watches a run and prints each finding as it comes.

    It takes the keyword options of `gradwalk.watch`.
    """

    def __init__(self, **options: Any) -> None:
        # This refuses bad options now. A PReLU draws none of the program's random numbers.
        watch(nn.PReLU(), **options)
        self._options = options
        self._watch: Watch | None = None
        self._is_open = False
        self._unlogged: dict[str, float] = {}
        self._shown = ""

    @property
    def report(self) -> Report:
        """The findings on the last training run, or on the one that is under way."""
        if self._watch is None:
            raise RuntimeError("There is no report yet. Give the callback to a trainer, and train.")
        return self._watch.report

    def _begin(self, model: nn.Module, steps_before: int) -> None:
        """Start a new watch, for a run that has already taken `steps_before` steps."""
        self._end(RuntimeError("the last run has not ended"))
        ours: dict[str, Any] = {"on_step": self._on_step, "on_finding": self._on_finding}
        self._watch = watch(model, **self._options | ours).resuming_after(steps_before).__enter__()
        self._is_open, self._unlogged, self._shown = True, {}, ""

    def _end(self, error: BaseException | None = None) -> None:
        """End the watch if it is open, and print its report."""
        if self._watch and self._is_open:
            self._is_open = False
            self._watch.__exit__(None, error)
            self._shown = ""  # the last report is printed even if it brings no news
            self._show()

    def _take_values(self) -> dict[str, float]:
        """Return the norms of the last step, once. The trainer logs its own loss."""
        values, self._unlogged = self._unlogged, {}
        return {key: value for key, value in values.items() if key != "loss"}

    def _on_step(self, step: int, values: dict[str, float]) -> None:
        """Keep the step's values for the trainer's log, and call the user's `on_step`."""
        self._unlogged = values
        if on_step := self._options.get("on_step"):
            on_step(step, dict(values))

    def _on_finding(self, group: Group) -> None:
        """Print the report, and call the user's `on_finding`."""
        self._show()
        if on_finding := self._options.get("on_finding"):
            on_finding(group)

    def _show(self) -> None:
        """Print the report if its headline has changed.

        Only rank 0 prints, since the other ranks mostly see the same.
        """
        assert self._watch is not None
        content, world = self._watch.report._content, frameworks.world()
        if content.headline != self._shown and not (world and world.rank):
            self._shown = content.headline
            output.show(
                dataclasses.replace(content, shows_inventory=False), sys.stderr, "gradwalk: "
            )
