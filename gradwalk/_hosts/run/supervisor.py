"""The watch that `gradwalk run` keeps in each process that trains."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
import uuid
from collections.abc import Callable

from torch.optim import Optimizer

from gradwalk._causes.findings import Ignore
from gradwalk._evidence.faults import Fault
from gradwalk._hosts.output import ErrorStream
from gradwalk._hosts.run import report as run_report
from gradwalk._hosts.run.folder import RunFolder, State, Status
from gradwalk._hosts.run.store_exchange import StoreExchange
from gradwalk._report.content import Content
from gradwalk._torch import distributed
from gradwalk._torch.patches import BackwardCall
from gradwalk._watch import hosts
from gradwalk._watch.passes import Pass
from gradwalk._watch.program_watch import ProgramWatch
from gradwalk._watch.watcher import DEFAULT_STEPS

#: That all is well is said at the end, or once the program has trained on for this long.
_SECONDS_BEFORE_ALL_CLEAR = 30
#: Rank 0 waits for the others only when the program is over.
_SECONDS_FOR_OTHER_RANKS = 20


class Supervisor(ProgramWatch):
    def __init__(self, folder: RunFolder, stream: ErrorStream) -> None:
        super().__init__(folder.options.steps, Ignore(folder.options.ignore))
        self._folder, self._stream = folder, stream
        self._status = Status(uuid.uuid4().hex, os.getpid(), time.time())
        self._has_begun = False  # to train, so that a report is expected of it
        self._exchange: StoreExchange | None = None
        self._sent: Status | None = None
        self._runs_tests = False
        self._threads: set[int] = set()  # that have run backward
        self._next_report = DEFAULT_STEPS  # with every step watched
        self._rested_at = self._next_look = 0.0

    def notice(self, optimizer: Optimizer) -> None:
        """For the optimizer whose making has started this watch."""
        self._guarded(self._on_new_group)(optimizer)

    def has_trained_on(self, thread: int | None) -> bool:
        return thread in self._threads

    @property
    def has_begun(self) -> bool:
        """Whether the program got as far as an optimizer or a backward pass."""
        return self._has_begun or bool(self._program.known_optimizers())

    def _begin(self) -> None:
        if world := distributed.world():
            attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
            self._status.rank, self._status.size, self._status.attempt = (
                world.rank,
                world.size,
                attempt,
            )
            # Kept, since the program may destroy its group before it ends.
            self._exchange = (
                StoreExchange(world.store, attempt, self._folder) if world.size > 1 else None
            )
        self._runs_tests = self._runs_tests or hosts.is_inside_a_test()
        self._has_begun, self._status.state = True, State.WATCHING
        self._folder.put_status(self._status)

    def _begin_pass(self, call: BackwardCall) -> Pass | None:
        if not self._has_begun or self._status.state is State.RESTING:
            self._begin()
        return super()._begin_pass(call)

    def _listen_always(self, call: BackwardCall) -> Callable[[BaseException | None], None] | None:
        self._threads.add(threading.get_ident())
        return super()._listen_always(call)

    def _diagnose(self, call: BackwardCall, error: BaseException, foreseen: list[Fault]) -> None:
        if not self._has_begun:
            self._begin()
        super()._diagnose(call, error, foreseen)

    def _rest_if_done(self) -> None:
        super()._rest_if_done()
        if self._history.steps is None and self._history.most_steps >= self._next_report:
            self._next_report *= 2
            self._on_news()

    def _on_news(self) -> None:
        self._publish(State.ONGOING if self._is_awake else State.RESTING)
        self._rested_at = time.monotonic()
        self._show_if_all_are_heard(even_all_clear=False)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        super()._after_step(optimizer, args, kwargs)
        if self._rested_at and (now := time.monotonic()) > self._next_look:
            self._next_look = now + 2
            is_time = now > self._rested_at + _SECONDS_BEFORE_ALL_CLEAR
            if self._receive() or is_time:
                self._show_if_all_are_heard(even_all_clear=is_time)
            if is_time and not (self._exchange and self._status.rank == 0):
                self._rested_at = 0.0
            elif is_time:  # other ranks may still send news, but there is no hurry
                self._rested_at, self._next_look = now + 600, now + _SECONDS_BEFORE_ALL_CLEAR

    def _show_if_all_are_heard(self, even_all_clear: bool) -> None:
        statuses = self._folder.statuses()
        if (
            any(map(run_report.unheard_ranks, run_report.jobs(statuses)))
            and not self._history.fault
        ):
            return
        has_news = any(status.has_news for status in statuses)
        if has_news or even_all_clear or len(statuses) == 1:
            content = run_report.combined(self._folder, statuses, has_died=False)
            # An optimizer whose turn has not come is no news yet.
            if has_news or (even_all_clear and content.ok):
                run_report.announce(self._folder, content, self._stream)
            run_report.write_files(self._folder, content, self._stream)

    def _with_caveat(self, content: Content) -> Content:
        return content.lacking(run_report.RUNS_TESTS) if self._runs_tests else content

    def _publish(self, state: State) -> None:
        content, status = self._with_caveat(self.report._content), self._status
        status.state, status.content = state, self._folder.put_content(content)
        status.has_news = bool(content.groups or content.warnings or self._history.fault)
        if self._exchange and status.rank and 0 in self._remote_ranks():
            self._send(self._exchange)
        self._folder.put_status(status)

    def _remote_ranks(self) -> list[int]:
        local = {s.rank for s in self._folder.statuses() if s.pid and s.size == self._status.size}
        return [rank for rank in range(self._status.size) if rank not in local]

    def _send(self, exchange: StoreExchange) -> None:
        status, sent = self._status, self._sent
        # Rank 0 may be gone by now, with its store, so say nothing twice.
        if sent and (sent.state, sent.content, sent.has_died) == (
            State.RESTING,
            status.content,
            status.has_died,
        ):
            return
        status.is_passed_on = False
        with contextlib.suppress(RuntimeError):
            exchange.send(status)
            self._sent, status.is_passed_on = dataclasses.replace(status), True

    def _receive(self) -> bool:
        if self._exchange is None or self._status.rank:
            return False
        try:
            return self._exchange.receive(self._remote_ranks())
        except RuntimeError:  # the store has gone; the report will say which ranks are missing
            self._exchange = None
            return False

    def finish(self, error: BaseException | None, has_died: bool) -> None:
        """The process is about to end, by `error` if there is one."""
        self._conclude(error, has_died)  # but go on listening: a step may run on another thread
        if not (
            self._has_begun or self._crash or self._history.fault or self._checks.failures(True)
        ):
            return
        status = self._status
        status.has_died = has_died
        status.crash = (
            self._folder.put_content(self._with_caveat(self._crash)) if self._crash else None
        )
        if status.crash and has_died and self._exchange and self._remote_ranks():
            with contextlib.suppress(RuntimeError):
                status.is_passed_on = not self._exchange.is_first_to_crash()
            self._exchange = None
        self._publish(State.ENDED)
        deadline = time.monotonic() + (0 if has_died else _SECONDS_FOR_OTHER_RANKS)
        while self._receive() or (self._is_waiting_for_ranks() and time.monotonic() < deadline):
            time.sleep(0.02)

    def _is_waiting_for_ranks(self) -> bool:
        if self._exchange is None or self._status.rank:
            return False
        done = {s.rank for s in self._folder.statuses() if s.state in (State.RESTING, State.ENDED)}
        return not done.issuperset(self._remote_ranks())
