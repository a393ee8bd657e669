"""The watch that `gradwalk run` keeps in each process that trains."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
import uuid

from gradwalk._debug.checks import judgement
from gradwalk._debug.checks.check import is_later_look
from gradwalk._debug.evidence import frameworks
from gradwalk._debug.log.log import Alarm, Gap
from gradwalk._debug.session.defaults import DEFAULT_STEPS
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.session.schedule import Schedule
from gradwalk._debug.session.session import Listener, Phase, Session
from gradwalk._hosts.options import Fate
from gradwalk._hosts.output import ErrorStream
from gradwalk._hosts.run import report as run_report
from gradwalk._hosts.run.folder import RunFolder, State, Status, StoreExchange

#: That all is well is said at the end, or once the program has trained on for this long.
_SECONDS_BEFORE_ALL_CLEAR = 30
#: Rank 0 waits for the others only when the program, or its process group, is over.
_SECONDS_FOR_OTHER_RANKS = 20


class Supervisor(Listener):
    def __init__(self, folder: RunFolder, stream: ErrorStream) -> None:
        options = folder.options
        schedule = Schedule(options.steps, options.all_cuts, options.verify)
        self.session = Session(Everywhere(), schedule, self)
        self._folder, self._stream, self._log = folder, stream, self.session.log
        self._status = Status(uuid.uuid4().hex, os.getpid(), time.time())
        self._has_begun = False  # to train, so that a report is expected of it
        self._exchange: StoreExchange | None = None
        self._sent: Status | None = None
        self._threads: set[int] = set()  # that have run backward
        self._alarms = self._steps = 0  # as of the last time that it published
        self._rested_at = self._next_look = 0.0

    def has_trained_on(self, thread: int | None) -> bool:
        return thread in self._threads

    @property
    def has_begun(self) -> bool:
        """Whether the program got as far as an optimizer or a backward pass."""
        return self._has_begun or bool(self.session.loop.roster.holders())

    def on_pass(self) -> None:
        self._threads.add(threading.get_ident())
        has_woken = self.session.phase is Phase.WATCHING and self._status.state is State.RESTING
        if self._has_begun and not has_woken:
            return
        status = self._status
        if world := frameworks.world():
            status.rank, status.size = world.rank, world.size
            status.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
            self._exchange = StoreExchange(status.attempt, self._folder) if world.size > 1 else None
            if self._exchange and world.rank == 0:
                with contextlib.suppress(RuntimeError):  # the others then report by themselves
                    self._exchange.listen(world.store)
        if _is_inside_a_test():
            self._log.gaps[Gap.RUNS_TESTS] = ""
        self._has_begun, status.state = True, State.WATCHING
        self._folder.put_status(status)

    def on_rest(self) -> None:
        self._publish(State.ONGOING if self.session.phase is Phase.WATCHING else State.RESTING)
        self._rested_at = time.monotonic()
        self._show_if_all_are_heard(even_all_clear=False)

    def on_step(self) -> None:
        log = self._log
        if log.watches_all and log.steps >= DEFAULT_STEPS:
            alarms = sum(
                len(seen) for kind, seen in log.sightings.items() if issubclass(kind, Alarm)
            )
            if alarms > self._alarms or (log.steps > self._steps and is_later_look(log.steps)):
                self._alarms, self._steps = alarms, log.steps
                self.on_rest()
        if self._rested_at and (now := time.monotonic()) > self._next_look:
            self._next_look = now + 2
            is_time = now > self._rested_at + _SECONDS_BEFORE_ALL_CLEAR
            if is_time and self._status.state is not State.WATCHING:
                self._publish(self._status.state)  # with what later looks have seen
                self._rested_at = now + 600
            if self._receive() or is_time:
                self._show_if_all_are_heard(even_all_clear=is_time)

    def before_group_ends(self) -> None:
        """The last chance to pass logs on."""
        if self._exchange and self._has_begun:
            self.session.look_now()
            self.session.guard(self._hand_over, State.ENDED, sys.exc_info()[1] is None)
            self._exchange = None

    def on_sigterm(self) -> None:
        if self._has_begun:
            self.session.guard(self._hand_over, State.ENDED, False)
            with contextlib.suppress(RuntimeError):
                if self._exchange and (world := frameworks.world()):
                    self._status.is_passed_on |= self._exchange.has_crashed(world.store)
                    self._folder.put_status(self._status)

    def finish(self, error: BaseException | None, has_died: bool) -> None:
        """The process is about to end, by `error` if there is one."""
        self.session.end(error, has_died)  # but go on listening: a step may run on another thread
        log, status = self._log, self._status
        has_alarm = any(issubclass(kind, Alarm) for kind in log.sightings)
        if not (self._has_begun or log.gaps or log.idle_steps or log.crash or has_alarm):
            return
        status.has_died = has_died
        if has_died and judgement.of_crash(log) and self._remote_ranks():
            status.is_passed_on, world = False, frameworks.world()
            with contextlib.suppress(RuntimeError):
                if self._exchange and world:
                    status.is_passed_on = not self._exchange.is_first_to_crash(world.store)
            self._exchange = None
        self._hand_over(State.ENDED, may_wait=not has_died)

    def _hand_over(self, state: State, may_wait: bool) -> None:
        self._publish(state)
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS * may_wait
        while self._receive() or (self._is_waiting_for_ranks() and time.monotonic() < deadline):
            time.sleep(0.02)

    def _show_if_all_are_heard(self, even_all_clear: bool) -> None:
        statuses, has_fault = self._folder.statuses(), Gap.FAULT in self._log.gaps
        if any(map(run_report.unheard_ranks, run_report.jobs(statuses))) and not has_fault:
            return
        content = run_report.combined(self._folder, statuses, Fate.DONE)
        # An optimizer whose turn has not come is no news yet.
        if content.groups or content.warnings or has_fault or (even_all_clear and content.ok):
            run_report.announce(self._folder, content, self._stream)
        run_report.write_files(self._folder, Fate.RUNNING.applied_to(content, None), self._stream)

    def _publish(self, state: State) -> None:
        status = self._status
        status.state, status.log = state, list(map(self._folder.put, self._log.dump()))
        if self._exchange and status.rank and 0 in self._remote_ranks():
            self._send(self._exchange)
        self._folder.put_status(status)

    def _remote_ranks(self) -> list[int]:
        local = {s.rank for s in self._folder.statuses() if s.pid and s.size == self._status.size}
        return [rank for rank in range(self._status.size) if rank not in local]

    def _send(self, exchange: StoreExchange) -> None:
        status, sent = self._status, self._sent
        with contextlib.suppress(RuntimeError):  # rank 0 may be gone by now, with its store
            if (world := frameworks.world()) and status != sent:
                exchange.send(world.store, status)
                status.is_passed_on = exchange.has_listener(world.store)
                self._sent = dataclasses.replace(status)

    def _receive(self) -> bool:
        if self._exchange is None or self._status.rank or not (world := frameworks.world()):
            return False
        try:
            return self._exchange.receive(world.store, self._remote_ranks())
        except RuntimeError:  # the store has gone; the report will say which ranks are missing
            self._exchange = None
            return False

    def _is_waiting_for_ranks(self) -> bool:
        if self._exchange is None or self._status.rank:
            return False
        done = {s.rank for s in self._folder.statuses() if s.state is State.ENDED}
        return not done.issuperset(self._remote_ranks())


def _is_inside_a_test() -> bool:
    """Whether pytest is running a test in this process, on any thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(f.f_globals.get("__name__") == "_pytest.runner" for s in stacks for f, _ in s)
