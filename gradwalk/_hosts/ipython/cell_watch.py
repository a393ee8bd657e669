"""The watch that `%%gradwalk` keeps on a cell, and when it shows its report."""

from __future__ import annotations

import time
from typing import Any

from IPython.display import display
from torch.optim import Optimizer

from gradwalk._hosts.ipython.cell import with_cell_names
from gradwalk._hosts.run import report as run_report
from gradwalk._hosts.run.folder import Options
from gradwalk._report.content import Content
from gradwalk._report.report import Report
from gradwalk._watch.block_watch import BlockWatch
from gradwalk._watch.watcher import DEFAULT_STEPS

#: A cell that trains on for this long is shown its problems without waiting for its end.
_SECONDS_BEFORE_PREVIEW = 5.0


class CellWatch(BlockWatch):
    def __init__(self, shell: Any, options: Options) -> None:
        super().__init__(options.steps, options.ignore, shares_trace=True)
        self._shell = shell
        self._preview: Any = None  # IPython's handle on it
        self._wait = _SECONDS_BEFORE_PREVIEW
        self._next_look = time.monotonic() + self._wait

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        super()._after_step(optimizer, args, kwargs)
        if self._preview or time.monotonic() < self._next_look:
            return
        history = self._history
        if self._is_awake and (history.steps is not None or history.most_steps < DEFAULT_STEPS):
            return
        self._wait *= 2
        self._next_look = time.monotonic() + self._wait
        content = self.report._content
        if content.groups or content.warnings:
            self._preview = display(Report(with_cell_names(content, self._shell)), display_id=True)

    def report_on(self, error: BaseException | None) -> Content:
        """Ends the watch and shows the report. `error` is what the cell raised."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        found, crash, has_trained, has_fault = self.finish(error)
        content = run_report.concluded(found, crash, has_died=error is not None)
        if isinstance(error, KeyboardInterrupt):
            content = run_report.as_interrupted(content)
        content = with_cell_names(content, self._shell)
        # The preview is emptied, not updated: the cell may have cleared its output since. It stays
        # beside the diagnosis of an error, which says nothing of the steps before.
        if self._preview and not crash:
            self._preview.update({"text/plain": ""}, raw=True)
        # Of a cell that raised before it began to train, the traceback says all.
        if error is None or has_trained or has_fault or content.groups:
            display(Report(content))
        return content
