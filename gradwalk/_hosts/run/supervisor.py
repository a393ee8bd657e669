"""The watch that `gradwalk run` keeps in each process that trains."""

import contextlib
import dataclasses
import math
import os
import sys
import time
import traceback
import uuid

from gradwalk._debug.checks import judgement
from gradwalk._debug.evidence import files, frameworks
from gradwalk._debug.log.log import Extras, UrgentEntry, WatchGap
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Group
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.session.live import Live
from gradwalk._debug.session.session import Listener, Session
from gradwalk._debug.torch_ import frames
from gradwalk._hosts.options import Fate
from gradwalk._hosts.output import ErrorStream
from gradwalk._hosts.run import fail_fast
from gradwalk._hosts.run import report as run_report
from gradwalk._hosts.run.folder import RunFolder, State, Status, StoreExchange
from gradwalk._hosts.run.tensorboard import Board

#: A clean report is shown at the end, and once the program has trained for this long.
_SECONDS_BEFORE_ALL_CLEAR = 30
#: The log is judged again at least this often, unless that would take over a 200th of the time.
_SECONDS_BETWEEN_REPORTS, _SHARE_OF_TIME = 10, 1 / 200
#: Rank 0 waits for the others only when the program, or its process group, is over.
_SECONDS_FOR_OTHER_RANKS = 20
#: Rank 0 asks at most this many ranks for their logs in one step. Each takes a few requests to the
#: store, for which training waits.
_RANKS_IN_A_STEP = 16


class Supervisor(Listener):
    """The owner of one process's Session, which publishes its log and reports as it goes.

    Logs go to the run's folder. Those of ranks on other machines reach rank 0 through the store of
    the process group.
    """

    def __init__(self, folder: RunFolder, stream: ErrorStream) -> None:
        options = folder.options
        extras = Extras(options.all_cuts, options.verify)
        self.session = Session(Everywhere(), options.steps, extras, self)
        self._folder, self._stream, self._log = folder, stream, self.session.log
        if options.record:
            self.session.record(options.record, options.steps, self._may_write_record)
        self._status = Status(uuid.uuid4().hex, os.getpid(), time.time())
        self._has_begun = False  # It has begun to train, so a report is expected of it.
        self.has_finished = False
        self._exchange: StoreExchange | None = None
        self._ranks_to_ask: list[int] = []  # These are to be asked before the next report.
        self._sent: Status | None = None
        self._next_report = self._earliest_report = self._all_clear_at = math.inf
        self._board: Board | None = None
        self._live: Live | None = None
        self._must_fail = False  # A finding on all the ranks together is to end the run.

    def begin(self) -> None:
        """Start watching, with live values and findings if an option needs them."""
        self.session.begin()
        options = self._folder.options
        if options.tensorboard or options.fail_fast:
            self._live = Live(self.session, self._judge, self._on_values, self._on_finding)
            self._live.begin()

    def _judge(self) -> Content:
        """Return the report on this process's own log."""
        options = self._folder.options
        return options.applied_to(judgement.of_loop(self._log, options.ignore))

    def _on_values(self, step: int, values: dict[str, float]) -> None:
        """Write the step's values to TensorBoard, and end the run if --fail-fast calls for it."""
        if self._folder.options.tensorboard:
            self.session.guard.even_if_idle(self._write_to_board, step, values)
        if self._must_fail:
            self._fail_fast()

    def _write_to_board(self, step: int, values: dict[str, float]) -> None:
        """Write the step's values, after deciding at step 1 whether this process writes at all.

        Rank 0 writes. A pipeline's other stages, and other jobs, get their own folders.
        """
        if step == 1:
            status, folder = self._status, str(self._folder.options.tensorboard)
            if not status.rank and self._folder.claim(f"board, at attempt {status.attempt}"):
                self._board = Board(folder)
            elif not status.rank or (
                self._log.stage and self._folder.claim(f"board {self._log.stage}")
            ):
                self._board = Board(os.path.join(folder, self._log.stage or f"process{status.pid}"))
        if self._board:
            self._board.add_step(step, values)

    def _on_finding(self, group: Group) -> None:
        """Write the finding to TensorBoard, and end the run if it is fatal."""
        if self._board:
            self.session.guard.even_if_idle(self._board.add_finding, group)
        if self.session.guard(lambda: self._is_fatal(self._judge())):
            self._fail_fast()

    def _is_fatal(self, content: Content) -> bool:
        """Return whether --fail-fast is on, and later steps cannot refute one of the problems."""
        options = self._folder.options
        groups = content.groups
        if options.fail_on_warnings:
            groups += content.warnings
        return bool(options.fail_fast) and any(not group._detail.so_far for group in groups)

    def _fail_fast(self) -> None:
        """Report and end the process, unless the watch has already ended."""
        if not self._log.has_ended:
            self.session.update_log()
            self.session.guard.even_if_idle(self._report_before_failing)
            fail_fast.end_process()

    def _report_before_failing(self) -> None:
        """Publish the log. If this process is the first to fail, report and end the others.

        This cannot wait until exit: the launcher may kill every process as soon as one has ended.
        """
        self._publish(State.ONGOING)
        is_first = self._folder.swap_mark(fail_fast.MARK, "")
        with contextlib.suppress(RuntimeError):
            if self._exchange and self._remote_ranks() and (world := frameworks.world()):
                is_first &= self._exchange.is_first_to_crash(world.store)
                self._status.is_passed_on = not is_first
        if is_first:
            content = run_report.combined(self._folder, self._folder.statuses(), Fate.FAILED_FAST)
            run_report.announce(self._folder, content, self._stream)
            run_report.write_files(self._folder, content, self._stream)
            fail_fast.end_others(self._folder)
        if self._board:
            own = self._judge()
            for group in own.groups + own.warnings:
                self._board.add_finding(group)
            self._board.flush()

    def has_trained_on(self, thread: int | None) -> bool:
        """Return whether the thread with this id has run a backward pass."""
        return thread in self.session.threads

    @property
    def has_begun(self) -> bool:
        """Whether the program got as far as an optimizer or a backward pass."""
        return self._has_begun or bool(self.session.loop.roster.optimizers())

    def _may_write_record(self) -> bool:
        """Claim the --record file, and return whether this process got it.

        A record is of one job. If the program runs several, that is the first to train.
        """
        if self._folder.claim(f"record, at attempt {self._status.attempt}"):
            return True
        if self._folder.claim("second record"):
            self._stream.say("several processes train by themselves. The record is of the first.")
        return False

    def on_first_pass(self) -> None:
        """Find this process's rank, and tell the run that a report is to be expected of it."""
        status = self._status
        if world := frameworks.world():
            status.rank, status.size = world.rank, world.size
            status.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
            self._exchange = StoreExchange(self._folder) if world.size > 1 else None
            if self._exchange and world.rank == 0:
                with contextlib.suppress(RuntimeError):  # The others then report by themselves.
                    self._exchange.listen(world.store)
        if _is_inside_a_test():
            self._log.gaps[WatchGap.RUNS_TESTS] = ""
        self._has_begun, self._earliest_report = True, 0.0
        self._all_clear_at = time.monotonic() + _SECONDS_BEFORE_ALL_CLEAR
        self._folder.put_status(status)
        self._must_fail = self._folder.has_mark(fail_fast.MARK)
        for file in frames.files_of_program():
            files.keep_as_it_is(file)

    def on_look(self) -> None:
        """Bring the next report forward, since some steps were judged or gradwalk has failed."""
        self._next_report = 0 if WatchGap.FAULT in self._log.gaps else self._earliest_report
        self.on_step()

    def on_step(self) -> None:
        """Publish the log and show any news, if a report is due.

        Rank 0 first collects the logs of the ranks on other machines, a few at each step.
        """
        now = time.monotonic()
        if self._ranks_to_ask:
            self._receive(self._ranks_to_ask[-_RANKS_IN_A_STEP:])
            del self._ranks_to_ask[-_RANKS_IN_A_STEP:]
        elif now >= self._next_report:
            self.session.update_log()
            self._publish(State.ONGOING)
            is_asking = self._exchange is not None and self._status.rank == 0
            self._ranks_to_ask = self._remote_ranks() if is_asking else []
        else:
            return
        if not self._ranks_to_ask:
            self._show_if_all_are_heard(even_all_clear=now > self._all_clear_at)
        self._earliest_report = now + (time.monotonic() - now) / _SHARE_OF_TIME
        self._next_report = max(self._earliest_report, now + _SECONDS_BETWEEN_REPORTS)

    def before_group_ends(self) -> None:
        """Exchange the final logs now, since the store ends with the process group."""
        if self._exchange and self._has_begun:
            self.session.update_log(is_last=True)
            self.session.guard.even_if_idle(self._hand_over, State.ENDED, sys.exc_info()[1] is None)
            self._exchange = None

    def on_sigterm(self) -> None:
        """Publish the log so far as final, without waiting for other ranks."""
        if self._has_begun:
            self.session.update_log()
            self.session.end_record(may_wait=False)
            self.session.guard.even_if_idle(self._hand_over, State.ENDED, False)
            with contextlib.suppress(RuntimeError):
                if self._exchange and (world := frameworks.world()):
                    self._status.is_passed_on |= self._exchange.has_crashed(world.store)
                    self._folder.put_status(self._status)

    def finish(self, error: BaseException | None, has_died: bool) -> None:
        """End the watch and publish the final log, as the process is about to end.

        `error` is the exception that ends it, if there is one.
        """
        # The hooks stay in place, since a step may still run on another thread.
        self.session.end(error, has_died)
        if self._live:
            self._live.end(self.session.guard.even_if_idle(self._judge))
        if self._board:
            self._board.close()
        log, status = self._log, self._status
        status.record_problem = self.session.record_problem if self._has_begun else ""
        has_urgent_entry = any(issubclass(kind, UrgentEntry) for kind in log.entries)
        if not (self._has_begun or log.gaps or log.idle_steps or log.crash or has_urgent_entry):
            return
        status.has_died = has_died
        if has_died and judgement.of_crash(log) and self._remote_ranks():
            status.is_passed_on, world = False, frameworks.world()
            with contextlib.suppress(RuntimeError):
                if self._exchange and world:
                    status.is_passed_on = not self._exchange.is_first_to_crash(world.store)
            self._exchange = None
        self._hand_over(State.ENDED, may_wait=not has_died)
        self.has_finished = True

    def _hand_over(self, state: State, may_wait: bool) -> None:
        """Publish the log and, on rank 0, collect those of the ranks on other machines.

        With `may_wait`, rank 0 waits a limited time for those ranks to end.
        """
        self._publish(state)
        seconds = _SECONDS_FOR_OTHER_RANKS if may_wait else 0
        deadline = time.monotonic() + seconds
        while self._receive(self._unfinished_ranks()) or time.monotonic() < deadline:
            if not self._unfinished_ranks():
                return
            time.sleep(0.02)

    def _show_if_all_are_heard(self, even_all_clear: bool) -> None:
        """Show and write a report on the run so far, if every rank has published a log.

        A fault of gradwalk's is shown without waiting for the ranks. A clean report is shown only
        with `even_all_clear`.
        """
        if self._folder.has_mark(fail_fast.MARK):
            self._must_fail = True
            return
        statuses, has_fault = self._folder.statuses(), WatchGap.FAULT in self._log.gaps
        if any(map(run_report.unheard_ranks, run_report.jobs(statuses))) and not has_fault:
            return
        content = run_report.combined(self._folder, statuses, None)
        self._must_fail |= self._is_fatal(content)
        # A report that is only incomplete is not shown yet: an optimizer's turn may still come.
        if content.groups or content.warnings or has_fault or (even_all_clear and content.ok):
            run_report.announce(self._folder, content, self._stream, is_last=False)
        run_report.write_files(self._folder, Fate.RUNNING.applied_to(content, None), self._stream)

    def _publish(self, state: State) -> None:
        """Write the log and the status to the folder, and send them to rank 0 if it is remote."""
        status = self._status
        status.state, status.log = state, list(map(self._folder.put, self._log.dump()))
        if self._exchange and status.rank and 0 in self._remote_ranks():
            self._send(self._exchange)
        self._folder.put_status(status)

    def _remote_ranks(self) -> list[int]:
        """Return the ranks that have no process in this folder, and so may be on other machines."""
        local = {s.rank for s in self._folder.statuses() if s.pid and s.size == self._status.size}
        return [rank for rank in range(self._status.size) if rank not in local]

    def _send(self, exchange: StoreExchange) -> None:
        """Send the status and its log to rank 0, if they have changed since the last time."""
        status, sent = self._status, self._sent
        with contextlib.suppress(RuntimeError):  # Rank 0 may be gone by now, with its store.
            if (world := frameworks.world()) and status != sent:
                exchange.send(world.store, status)
                status.is_passed_on = exchange.has_listener(world.store)
                self._sent = dataclasses.replace(status)

    def _receive(self, ranks: list[int]) -> bool:
        """On rank 0, fetch what these ranks have sent, and return whether any of it was new."""
        if self._exchange is None or self._status.rank:
            return False
        world = frameworks.world()
        if not world:
            return False
        try:
            return self._exchange.receive(world.store, ranks, self._status.attempt)
        except RuntimeError:  # The store has gone. The report will say which ranks are missing.
            self._exchange = None
            return False

    def _unfinished_ranks(self) -> list[int]:
        """Return the ranks on other machines that rank 0 has yet to hear the end of."""
        if self._exchange is None or self._status.rank:
            return []
        done = {s.rank for s in self._folder.statuses() if s.state is State.ENDED}
        return [rank for rank in self._remote_ranks() if rank not in done]


def _is_inside_a_test() -> bool:
    """Return whether pytest is running a test in this process, on any thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    modules = (frame.f_globals.get("__name__") for stack in stacks for frame, _ in stack)
    return any(module == "_pytest.runner" for module in modules)
