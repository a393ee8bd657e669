"""The watch on one test or one cell, in a process that runs many."""

import mmap
import os

from gradwalk._debug.checks import judgement
from gradwalk._debug.checks.errors import Raised
from gradwalk._debug.log.log import Extras, WatchGap
from gradwalk._debug.report.content import Content
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.session.session import Listener, Session
from gradwalk._debug.torch_ import patches
from gradwalk._hosts.options import Options


class Block:
    """Call `begin` first, and `finish` last."""

    def __init__(self, options: Options, listener: Listener | None, shares_trace: bool) -> None:
        finder, extras = Everywhere(has_bystanders=True), Extras(options.all_cuts, options.verify)
        self.session = Session(finder, options.steps, extras, listener, shares_trace)
        self._options = options
        self._process, self._patch = os.getpid(), patches.around_backward(self._note_process)
        self._has_child_trained = mmap.mmap(-1, 1)  # which forked children share

    def begin(self) -> None:
        self.session.begin()
        self._patch.__enter__()

    def _note_process(self, call: patches.BackwardCall) -> None:
        if os.getpid() != self._process and call.fills_grad:
            self._has_child_trained[0] = 1

    @property
    def has_fault(self) -> bool:
        """Of gradwalk's own."""
        return WatchGap.FAULT in self.session.log.gaps

    @property
    def crash(self) -> Content | None:
        return judgement.of_crash(self.session.log)

    def finish(
        self, error: BaseException | None, excuses_caught: bool = False
    ) -> tuple[Content, Content | None]:
        """The report and the crash. With `excuses_caught`, an error that was caught is neither."""
        session, log = self.session, self.session.log
        self._patch.__exit__(None, None, None)
        session.close(error)
        if self._has_child_trained[0]:
            log.gaps[WatchGap.CHILD_PROCESS] = ""
        if excuses_caught and error is None:
            log.forget_error(Raised)
        # A fault in judging would end a whole run of pytest, or hide a cell's error.
        content = session.guard.even_if_idle(judgement.of_loop, log, self._options.ignore)
        content = content or Content((), "parameter", missing=tuple(judgement.gaps_of(log)))
        return self._options.applied_to(content), self.crash
