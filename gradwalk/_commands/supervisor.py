"""`gradwalk run`, inside the program: watch it, and say once what was found."""

from __future__ import annotations

import argparse
import os
import sys
import time
from typing import Any

from gradwalk import _ranks
from gradwalk._commands import crash
from gradwalk._commands.output import first_line, show, write_files
from gradwalk._diagnosis import outcome
from gradwalk._diagnosis.findings import Ignore
from gradwalk._report import storage
from gradwalk._report.content import Content
from gradwalk._report.report import Report
from gradwalk._torch.distributed import default_store
from gradwalk._trace import paused, recorder_of
from gradwalk._watch import Watch

_SECONDS_FOR_OTHER_RANKS = 20


class Supervisor(Watch):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(None, None, options.steps, Ignore(options.ignore))
        self._options, self._process = options, os.getpid()
        self._store: Any = None
        self._is_silent = False
        self.has_findings = False

    def finish(self, error: BaseException | None) -> None:
        """The program has ended, by `error` if there is one."""
        if os.getpid() != self._process:
            return
        self._is_silent = error is not None and not self._history.passes
        try:
            if error is not None and crash.is_about_gradients(error):
                self._is_silent = True
                self._explain(error)
        finally:
            self.__exit__()

    def _explain(self, error: BaseException) -> None:
        recorder = recorder_of(self._trace) if self._trace else None
        with paused():
            content = crash.diagnose(error, recorder, outcome.of_last_pass(self._history))
        store = self._store or default_store()
        if content is not None and (store is None or store.add("gradwalk/crashes", 1) == 1):
            print(file=sys.stderr)
            self._publish(Report(content), in_full=True)

    def _on_backward(self, outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        # The program may destroy its group before it ends.
        self._store = self._store or default_store()
        super()._on_backward(outputs, inputs)

    def _on_end(self, report: Report) -> None:
        try:
            if not self._is_silent and (content := self._from_all_ranks(report._content)):
                self._publish(Report(content))
        except Exception as error:
            print(f"gradwalk: could not report: {first_line(error)}", file=sys.stderr)

    def _from_all_ranks(self, content: Content) -> Content | None:
        """The merged report on rank 0, else None. Through the store: a collective could hang."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self._store is None or size == 1:
            return None if rank else content
        keys = {each: f"gradwalk/report/{each}" for each in range(size)}
        self._store.set(keys[rank], storage.dump(content))
        if rank:
            return None
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(0.02)
        arrived = {
            r: storage.load(self._store.get(key))
            for r, key in keys.items()
            if self._store.check([key])
        }
        content = _ranks.merged(arrived)
        return (
            content
            if len(arrived) == size
            else content.noting(f"Only {len(arrived)} of {size} ranks reported.")
        )

    def _publish(self, report: Report, in_full: bool = False) -> None:
        content = report._content
        self.has_findings |= not report.ok
        remarks = [note for note in content.notes if not note.startswith(outcome.WATCHED)]
        has_notes = any(
            finding._detail.notes for finding in content.findings if finding.status == "reachable"
        )
        if in_full or not report.ok or remarks or has_notes:
            show(report, sys.stderr, "gradwalk: ")
        else:
            print(
                f"gradwalk: {content.headline}. {' '.join(content.notes)}",
                file=sys.stderr,
                flush=True,
            )
        write_files(report, self._options)
