"""gradwalk's part in one process of a run: start watching it, and report when it ends.

Nothing here imports torch before the program has.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gradwalk._debug.compare.path import is_foreign
from gradwalk._debug.report.content import NOTHING_AUDITED, Content
from gradwalk._debug.report.names import first_line
from gradwalk._hosts import shadowing
from gradwalk._hosts.options import Fate
from gradwalk._hosts.output import ErrorStream
from gradwalk._hosts.run import fail_fast
from gradwalk._hosts.run import report as run_report
from gradwalk._hosts.run.folder import RunFolder, State, Status, is_running
from gradwalk._hosts.run.sigterm import Sigterm

if TYPE_CHECKING:
    from gradwalk._hosts.run.supervisor import Supervisor

#: How long the root, once the program is over, waits for children that are still watching.
_SECONDS_FOR_CHILDREN = 10


def join_as_child(path: str) -> None:
    """Join the run whose folder is at `path`, and report to it when this process exits."""
    with contextlib.suppress(OSError):  # The run may be over, and its folder gone.
        process = Process(RunFolder(path), is_root=False)
        process.on_torch()
        atexit.register(process.end)


class Process:
    """The root or a child process of a run, with the hooks that start and end its watch.

    A child is watched only from its first optimizer or backward pass on, since most never train.

    A forked child inherits this object, and counts as a new process.
    """

    def __init__(self, folder: RunFolder, is_root: bool) -> None:
        self._folder, self._root = folder, os.getpid() if is_root else None
        self._stream = ErrorStream() if is_root else None
        self._patches = contextlib.ExitStack()  # never closed
        self._supervisor: Supervisor | None = None
        # These are process ids and not flags, so that they do not hold for a forked child.
        self._started_in = self._ended_in = 0
        self._error: BaseException | None = None
        self._has_failed = self._has_patched_exits = False
        self._sigterm = Sigterm(self._on_sigterm) if is_root else None

    @property
    def stream(self) -> ErrorStream:
        """The stream for gradwalk's messages, which a child opens only when it needs it."""
        if self._stream is None:
            self._stream = ErrorStream()
        return self._stream

    def on_torch(self) -> None:
        """Install the hooks that start the watch, now that torch has been imported.

        The root starts watching at once.
        """
        with self._contained(), shadowing.own_imports():
            from gradwalk._debug.torch_ import patches

            self._patches.enter_context(patches.after_new_group(self._start_if_new))
            self._patches.enter_context(patches.around_backward(lambda _: self._start_if_new(None)))
            self._patches.enter_context(patches.before_group_ends(self._before_group_ends))
        if self._root is not None:
            self._start_if_new(None)

    def _start_if_new(self, optimizer: Any) -> None:
        """Start watching, unless this process has done so, has ended or is a DataLoader worker.

        `optimizer` is the one that has prompted this call, if any.
        """
        if os.getpid() in (self._started_in, self._ended_in):
            return
        data_module = sys.modules.get("torch.utils.data")
        if data_module and data_module.get_worker_info():
            return
        self._started_in, self._supervisor = os.getpid(), None
        self._error, self._has_failed = None, False
        with self._contained(), shadowing.own_imports():
            from gradwalk._hosts.run.supervisor import Supervisor
            from gradwalk._walk.load import C

            self._patch_exits()
            supervisor = Supervisor(self._folder, self.stream)
            supervisor.begin()
            self._supervisor = supervisor
            if self._root != os.getpid():
                self._sigterm = Sigterm(self._on_sigterm)
            if self._sigterm:
                self._sigterm.limit_with(C.limit_sigterm)
            if optimizer is not None:
                supervisor.session.notice(optimizer)

    def _own_supervisor(self) -> Supervisor | None:
        """Return this process's supervisor, and never one that was inherited through a fork."""
        return self._supervisor if self._started_in == os.getpid() else None

    def _before_group_ends(self) -> None:
        """Let the supervisor pass its log on before the process group is destroyed."""
        if supervisor := self._own_supervisor():
            supervisor.before_group_ends()

    def _on_sigterm(self, is_ending: bool) -> None:
        """Publish the log so far and, in the root, report on the run.

        `is_ending` says that the signal is about to end the process.
        """
        if self._folder.has_mark(fail_fast.MARK):
            fail_fast.end_process()
        # A pool terminates its workers just as they end by themselves.
        supervisor = self._own_supervisor()
        if supervisor and not supervisor.has_finished:
            supervisor.on_sigterm()
        if self._root == os.getpid() and self._ended_in != os.getpid():
            self._report(supervisor, Fate.TERMINATED)
            if is_ending:
                self._folder.remove()

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """Catch a fault of gradwalk's in the block, and mark the report as incomplete.

        The program goes on undisturbed.
        """
        try:
            yield
        except Exception as error:
            sentence = f"gradwalk could not watch, after a fault of its own: {first_line(error)}"
            with contextlib.suppress(OSError):  # The run may be over, and its folder gone.
                name = f"fault-{os.getpid()}"
                self._folder.put_status(
                    Status(name, os.getpid(), time.time(), state=State.ENDED, fault=sentence)
                )
                if self._folder.claim(sentence):
                    self.stream.say(sentence)

    def _patch_exits(self) -> None:
        """Patch the exit functions and the exception hooks, once, to learn how the process ends.

        They cover the places where no `except` of ours is around the program.
        """
        from gradwalk._debug.torch_.wrapping import wrapped

        def exit_at_once(original: Any, /, status: int) -> None:
            """Report before `os._exit`, which skips the atexit handlers."""
            try:
                if self._started_in == os.getpid():
                    status = self.end(self._error, failed=status != 0) or status
            finally:
                original(status)

        def exit_(original: Any, status: object = None, /) -> None:
            """Record whether `sys.exit` was called for a failure, and for which error."""
            self._has_failed = status not in (None, 0)
            if self._has_failed:
                self._error = sys.exc_info()[1] or self._error
            else:
                self._error = None
            original(status)

        def on_error(original: Any, kind: Any, error: BaseException, traceback: Any) -> None:
            """Record an uncaught exception."""
            self._error, self._has_failed = error, True
            original(kind, error, traceback)

        def on_thread_error(original: Any, args: Any) -> None:
            """Record an uncaught exception on a thread, if that thread has trained."""
            thread = args.thread.ident if args.thread else None
            is_failure = not issubclass(args.exc_type, SystemExit)
            if is_failure and self._supervisor and self._supervisor.has_trained_on(thread):
                self._error, self._has_failed = args.exc_value, True
            original(args)

        if not self._has_patched_exits:
            self._has_patched_exits = True
            patches: list[tuple[object, str, Any]] = [
                (os, "_exit", exit_at_once),
                (threading, "excepthook", on_thread_error),
            ]
            if self._root != os.getpid():
                patches += [(sys, "exit", exit_), (sys, "excepthook", on_error)]
            for owner, name, around in patches:
                self._patches.enter_context(wrapped(owner, name, around))

    def end(self, error: BaseException | None = None, failed: bool = False) -> int:
        """End the watch and, in the root, report on the whole run.

        Return the exit code that gradwalk asks for in the place of the program's 0.
        """
        pid, has_died = os.getpid(), failed or self._has_failed
        if self._ended_in == pid:
            return 0
        self._ended_in = pid
        supervisor = self._own_supervisor()
        with self._contained():
            if supervisor:
                supervisor.finish(error or self._error, has_died)
        try:
            if pid == self._root:
                if isinstance(error, KeyboardInterrupt):
                    fate = Fate.INTERRUPTED
                elif has_died:
                    fate = Fate.DIED
                else:
                    fate = Fate.DONE
                code = self._report(supervisor, fate)
                return 0 if failed else code
            if supervisor and has_died:
                self._report_for_root()
        except Exception as fault:
            if pid == self._root:
                self.stream.say(f"could not report: {first_line(fault)}")
                return 2 if self._folder.options.strict and not failed else 0
        finally:
            if pid == self._root:
                self._folder.remove()
        return 0

    def _report_for_root(self) -> None:
        """Report from a child that is dying, if its parent is one of the ranks.

        A root that is itself a rank, as under Lightning, is killed when another rank dies.
        """
        statuses = self._folder.statuses()
        if self._folder.has_mark(fail_fast.MARK):
            return
        if any(status.pid == os.getppid() and status.size > 1 for status in statuses):
            content = run_report.combined(self._folder, statuses, Fate.DIED)
            run_report.announce(self._folder, content, self.stream)
            run_report.write_files(self._folder, content, self.stream)

    def _report(self, supervisor: Supervisor | None, fate: Fate) -> int:
        """Show and write the report on the whole run, and return gradwalk's exit code."""
        if self._folder.has_mark(fail_fast.MARK):
            return 1  # The process that ended the run has already reported.
        folder, is_done = self._folder, fate is Fate.DONE
        statuses = self._statuses_when_children_are_done(_SECONDS_FOR_CHILDREN if is_done else 1)
        if statuses and all(status.is_passed_on for status in statuses):
            return 0
        if statuses:
            with shadowing.own_imports():
                content = run_report.combined(folder, statuses, fate)
        else:
            sentence = "Nothing was audited, since the program never imported torch."
            missing = (NOTHING_AUDITED if self._started_in else sentence,)
            content = fate.applied_to(Content((), "parameter", missing=missing), None)
        # If the program died before it began to train, its traceback is enough.
        if statuses or is_done or (supervisor and supervisor.has_begun):
            run_report.announce(folder, content, self.stream)
        is_written = run_report.write_files(folder, content, self.stream)
        record = folder.options.record
        if record and (not os.path.exists(record) or is_foreign(record)):
            problems = (status.record_problem for status in statuses if status.record_problem)
            why = next(problems, "no backward pass has reached a model, or rank 0 did not end")
            self.stream.say(f"did not write {record}, since {why}.")
            is_written = False
        if code := folder.options.exit_code(content):
            return code
        return 0 if is_written else 2

    def _statuses_when_children_are_done(self, seconds: float) -> list[Status]:
        """Return all the statuses, after waiting up to `seconds` for the children to finish."""
        deadline = time.monotonic() + seconds
        while True:
            statuses = self._folder.statuses()
            busy = (s for s in statuses if s.state in (State.BEGUN, State.ONGOING))
            if time.monotonic() > deadline or not any(is_running(status.pid) for status in busy):
                return statuses
            time.sleep(0.02)
