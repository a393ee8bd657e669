"""Watch one test or one notebook cell, in a process that runs many."""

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


class WatchedBlock:
    """A watch on one test or cell. Call `begin` first, and `finish` last."""

    def __init__(self, options: Options, listener: Listener | None, shares_trace: bool) -> None:
        finder, extras = Everywhere(has_bystanders=True), Extras(options.all_cuts, options.verify)
        self.session = Session(finder, options.steps, extras, listener, shares_trace)
        self._options = options
        self._process, self._patch = os.getpid(), patches.around_backward(self._note_process)
        self._has_child_trained = mmap.mmap(-1, 1)  # Forked children share this byte.

    def begin(self) -> None:
        """Start watching."""
        self.session.begin()
        self._patch.__enter__()

    def _note_process(self, call: patches.BackwardCall) -> None:
        """Record that a forked child has trained, which this process's watch cannot see."""
        if os.getpid() != self._process and call.fills_grad:
            self._has_child_trained[0] = 1

    @property
    def has_fault(self) -> bool:
        """Whether gradwalk itself has failed during the watch."""
        return WatchGap.FAULT in self.session.log.gaps

    @property
    def crash(self) -> Content | None:
        """The diagnosis of the last error in a backward pass, or None if there is none."""
        return judgement.of_crash(self.session.log)

    def finish(
        self, error: BaseException | None, excuses_caught: bool = False
    ) -> tuple[Content, Content | None]:
        """Stop watching, and return the report and the diagnosis of any failed backward pass.

        `error` is what the test or cell raised. With `excuses_caught`, an error that the code
        itself has caught appears in neither result.
        """
        session, log = self.session, self.session.log
        self._patch.__exit__(None, None, None)
        session.close(error)
        if self._has_child_trained[0]:
            log.gaps[WatchGap.CHILD_PROCESS] = ""
        if excuses_caught and error is None:
            log.forget_error(Raised)
        # Judge under the guard: a fault here would end a whole pytest run, or hide a cell's error.
        content = session.guard.even_if_idle(judgement.of_loop, log, self._options.ignore)
        if not content:
            content = Content((), "parameter", missing=tuple(judgement.gaps_of(log)))
        return self._options.applied_to(content), self.crash
