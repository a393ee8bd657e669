"""Hand the values of each step, and each finding, to the program's functions while it runs."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from gradwalk._debug.log.log import UrgentEntry
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Cause, Group
from gradwalk._debug.session.session import Session
from gradwalk._debug.torch_ import patches
from gradwalk._debug.trace import paused
from gradwalk._walk.compiler import uncompiled

OnStep: TypeAlias = Callable[[int, dict[str, float]], object]
OnFinding: TypeAlias = Callable[[Group], object]

#: When nothing has changed, judging the log again may take this share of the loop's time.
_SHARE_OF_TIME = 0.02
#: Some findings need a change to last. So the log is judged this many steps after each change.
_STEPS_AFTER_CHANGE = (1, 2, 4, 6, 8, 12, 16, 32)


class Live:
    """Calls the user's `on_step` and `on_finding` while the loop runs.

    They are called outside the Session's guard, so what they raise reaches the loop. `judge`
    returns the report so far. Call `begin` after the Session has begun, and `end` after it has
    ended.
    """

    def __init__(
        self,
        session: Session,
        judge: Callable[[], Content],
        on_step: OnStep | None,
        on_finding: OnFinding | None,
    ) -> None:
        assert session.loop.observer is not None
        self._session, self._history = session, session.loop.observer.history
        self._judge, self._on_step, self._on_finding = judge, on_step, on_finding
        self._hooks, self._lock = contextlib.ExitStack(), threading.Lock()
        self._delivered: set[object] = set()
        self._state: object = None  # what the log was like when it was last judged
        self._steps_since_change, self._next_judging = 0, math.inf
        self._has_raised = False

    def begin(self) -> None:
        """Install the hooks that run after each step and each backward pass."""
        self._history.keeps_rows = self._on_step is not None
        self._hooks.enter_context(patches.around_steps(None, self._after_step))
        self._hooks.enter_context(patches.around_backward(lambda call: self._after_pass))

    def end(self, content: Content | None) -> None:
        """Deliver the last steps and the final report's new findings, and remove the hooks."""
        with self._hooks:
            if not self._has_raised:
                self._deliver_steps()
                self._deliver_findings(content.groups + content.warnings if content else ())

    def _after_pass(self, error: BaseException | None) -> None:
        """Treat a backward pass as a step, in a loop that has no optimizer."""
        if error is None and self._history.counts_passes:
            self._after_step()

    @uncompiled
    def _after_step(self, *_: object) -> None:
        """Deliver the steps whose values have arrived and, if judging is due, new findings."""
        # The lock also keeps a callback that itself trains from being called recursively.
        if self._session.guard.is_off or patches.in_backward() or not self._lock.acquire(False):
            return
        try:
            self._deliver_steps()
            if self._on_finding and self._is_judging_due():
                self._deliver_findings(self._established())
        except BaseException:
            self._has_raised = True
            raise
        finally:
            self._lock.release()

    def _deliver_steps(self) -> None:
        """Call `on_step` for each step that waits in the history."""
        rows = self._history.rows
        while rows and self._on_step:
            with paused():
                self._on_step(*rows.pop(0))

    def _is_judging_due(self) -> bool:
        """Count a step, and return whether the log should be judged again now."""
        session = self._session
        urgent_entries = sum(
            len(own)
            for kind, own in list(session.log.entries.items())
            if issubclass(kind, UrgentEntry)
        )
        state, before = (session.looks, urgent_entries), self._state
        self._state = state
        if state == before:
            self._steps_since_change += 1
        else:
            self._steps_since_change = 0
        if not session.looks:  # the first steps have yet to be judged
            return bool(urgent_entries) and state != before
        is_recent = self._steps_since_change in (0, *_STEPS_AFTER_CHANGE)
        return is_recent or time.monotonic() >= self._next_judging

    def _established(self) -> tuple[Group, ...]:
        """Return the groups and warnings that later steps cannot refute."""
        start = time.monotonic()
        self._session.update_log(with_history=False)
        content = self._session.guard(self._judge)
        self._next_judging = start + (time.monotonic() - start) / _SHARE_OF_TIME
        groups = content.groups + content.warnings if content else ()
        return tuple(group for group in groups if not group._detail.so_far)

    def _deliver_findings(self, groups: tuple[Group, ...]) -> None:
        """Call `on_finding` for each group whose cause and place it has not been given before."""
        if not self._on_finding:
            return
        for group in groups:
            # A loop's first NaN is one event, even if a later report names a better line for it.
            where = None
            if group.cause is not Cause.NON_FINITE:
                where = (group.file, group.line or group._variant)
            if (group.cause, where) not in self._delivered:
                self._delivered.add((group.cause, where))
                with paused():
                    self._on_finding(group)
