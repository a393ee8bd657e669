"""The watch that `%%gradwalk` keeps on a cell, and when it shows its report."""

from __future__ import annotations

import time
from typing import Any

from IPython.display import display

from gradwalk._checks import judgement
from gradwalk._hosts.block import Block
from gradwalk._hosts.ipython.cell import with_cell_names
from gradwalk._hosts.options import Fate, Options
from gradwalk._report.content import Content
from gradwalk._report.report import Report
from gradwalk._session.defaults import DEFAULT_STEPS
from gradwalk._session.session import Listener, Phase

#: A cell that trains on for this long is shown its problems without waiting for its end.
_SECONDS_BEFORE_PREVIEW = 5.0


class CellWatch(Listener):
    def __init__(self, shell: Any, options: Options) -> None:
        self._block, self._options = Block(options, self, shares_trace=True), options
        self.session = self._block.session
        self._shell = shell
        self._preview: Any = None  # IPython's handle on it
        self._wait = _SECONDS_BEFORE_PREVIEW
        self._next_look = time.monotonic() + self._wait

    def on_step(self) -> None:
        if self._preview or time.monotonic() < self._next_look:
            return
        log = self.session.log
        if self.session.phase is Phase.WATCHING and (
            not log.watches_all or log.steps < DEFAULT_STEPS
        ):
            return
        self._wait *= 2
        self._next_look = time.monotonic() + self._wait
        content = self._options.applied_to(judgement.of_loop(log, self._options.ignore))
        if content.groups or content.warnings:
            self._preview = display(Report(with_cell_names(content, self._shell)), display_id=True)

    def report_on(self, error: BaseException | None) -> Content:
        """Ends the watch and shows the report. `error` is what the cell raised."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        found, crash = self._block.finish(error)
        content = with_cell_names(Fate.after(error).applied_to(found, crash), self._shell)
        # The preview is emptied, not updated: the cell may have cleared its output since. It stays
        # beside the diagnosis of an error, which says nothing of the steps before.
        if self._preview and not crash:
            self._preview.update({"text/plain": ""}, raw=True)
        # Of a cell that raised before it began to train, the traceback says all.
        if error is None or self.session.log.passes or self._block.has_fault or content.groups:
            display(Report(content))
        return content
