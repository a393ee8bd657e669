"""Observe every pass and step of a training loop, and hand the traced ones on to `Tracing`."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.optim import Optimizer

from gradwalk._debug.checks import errors
from gradwalk._debug.checks.check import LogEntries, Loop, OptimizerStep
from gradwalk._debug.checks.judgement import CHECKS
from gradwalk._debug.checks.norms import NormHistory
from gradwalk._debug.clock import Clock, is_milestone
from gradwalk._debug.evidence import frameworks, optimizers
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.log.log import Condition, Extras, Log, WatchGap
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import OptimizerHandle
from gradwalk._debug.report.names import first_line
from gradwalk._debug.session import crash
from gradwalk._debug.session.finders import Finder
from gradwalk._debug.session.guard import Guard
from gradwalk._debug.session.tracing import Tracing
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.batch import may_read_devices
from gradwalk._debug.torch_.patches import BackwardCall, Ending, Patch
from gradwalk._debug.trace import call_traced
from gradwalk._walk.arguments import find_endpoints
from gradwalk._walk.load import C, extension

if TYPE_CHECKING:
    from gradwalk._debug.compare.recording import RunRecorder

#: Only this many errors are diagnosed, since a program may catch the same error in a loop.
_MAX_DIAGNOSED_ERRORS = 16


class _OuterStep(NamedTuple):
    """An optimizer's step that is under way, and that may hand its work to an inner one."""

    optimizer: weakref.ref[Optimizer]
    number: int
    passes: int  # how many the observer had seen when it began


class Listener:
    """The events that a host, such as `gradwalk run`, can hear of inside the Session's hooks."""

    def on_first_pass(self) -> None:
        """Called before the program runs the autograd engine for the first time."""

    def on_step(self) -> None:
        """Called after an optimizer has stepped or, in a loop that has none, after a pass."""

    def on_look(self) -> None:
        """Called after a few steps have been judged in full, or a fault has ended the watch."""


class Session:
    """Hooks into backward passes and optimizer steps, and writes what they show into a Log.

    With `shares_trace`, calls such as `explain` may use the Session's trace. Without it, they
    answer as they would if nothing were watched.
    """

    def __init__(
        self,
        finder: Finder,
        steps: int | None,
        extras: Extras,
        listener: Listener | None = None,
        shares_trace: bool = True,
    ) -> None:
        extension()  # if it cannot be built, raise before any hook is in place
        self.log, self.clock = Log(extras=extras), Clock(steps)
        self.guard = Guard(self._on_fault)
        self._finder, self._listener = finder, listener or Listener()
        self._observer = C.Observer(frames.owners(call_traced.__code__))
        roster = Roster(self.log, self._observer)
        self.loop = Loop(self.log, roster, list, self.clock, self._observer)
        self._checks = [check(self.loop) for check in CHECKS]
        [self._norms] = (check for check in self._checks if isinstance(check, NormHistory))
        self._tracing = Tracing(self.loop, self._checks, finder, shares_trace)
        self.loop.recorders = self._tracing.recorders
        self._hooks = contextlib.ExitStack()
        self._steps: dict[int, int] = {}  # the number of each step under way, by optimizer id
        self._outer_steps: dict[int, _OuterStep] = {}  # by thread
        self._after_untraced_pass = self.guarded(self._after_pass)
        self._errors = 0
        self.looks = 0  # how many have ended
        self.threads: set[int] = set()  # the threads that have run the engine
        self._is_in_look = self._has_stopped = False
        self._recorder: RunRecorder | None = None

    def record(
        self, path: str, steps: int | None, may_write: Callable[[], bool] = lambda: True
    ) -> None:
        """Also record the first steps into a file. Call this before `begin`."""
        from gradwalk._debug.compare.recording import RunRecorder

        self._recorder = RunRecorder(path, steps, self.loop, self, may_write)

    @property
    def record_problem(self) -> str:
        """Why no record has been written, if one was asked for."""
        return self._recorder.problem if self._recorder else ""

    def end_record(self, may_wait: bool) -> None:
        """Finish the record, if one was asked for. This works even after the hooks are off."""
        if self._recorder:
            self.guard.even_if_idle(self._recorder.end, may_wait)

    def begin(self) -> None:
        """Install the hooks, and start the first look."""
        hook = self._hooks.enter_context
        hook(patches.swaps_allowed)
        hook(patches.kept_out_of_captures)
        self._hooks.callback(self._observer.close)
        self._finder.begin(self.log, self.loop.roster)
        self._is_in_look = True
        self._tracing.switch_on(is_at_start=True)
        hook(patches.around_backward(self.guarded(self._before_engine)))
        hook(patches.around_steps(self.guarded(self._before_step), self.guarded(self._after_step)))
        hook(patches.after_new_group(self.notice))
        for check in self._checks:
            check.begin(self)
        if self._recorder:
            self._hooks.callback(self._recorder.close)
            self._recorder.begin()

    def end(self, error: BaseException | None = None, has_died: bool = False) -> None:
        """Complete the log, because the program is over. `error` is what it died of, if known.

        The hooks stay installed, and do nothing.
        """
        self.guarded(self._conclude)(error, has_died or error is not None)
        self.end_record(may_wait=not (has_died or error))
        self.log.has_ended = True
        self._stop()

    def close(self, error: BaseException | None) -> None:
        """End the session, and remove the hooks.

        Do not call this inside a step, because torch is then iterating over the hooks.
        """
        with self._hooks:
            self.end(error)
        del self._finder, self._tracing.finder  # this lets go of any model that it was given
        # If another thread closed the trace, this thread still has its callback. This removes it.
        C.set_traces_of_thread(C.traces_of_thread())

    def update_log(self, is_last: bool = False, with_history: bool = True) -> None:
        """Put what has been observed into the log. With `is_last`, wait for the devices."""
        self.guarded(self._conclude_so_far if is_last else self._update_log)()
        if with_history:
            self.guarded(self._norms.copy_to_log)()

    def notice(self, optimizer: Optimizer) -> None:
        """Take note that an optimizer has been given parameters."""
        self.guarded(self._on_new_group)(optimizer)

    def guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `action` as a hook, inside the guard."""
        return functools.partial(self.guard, action)

    def listen(self, patch: Patch, listener: Callable[..., LogEntries | None]) -> None:
        """Install `patch`, and log what `listener` returns for each of its events.

        The listener hears only of what the loop's own threads do outside a backward pass.
        """

        def tell(*news: object) -> None:
            if not patches.in_backward() and self._is_ours():
                self.log.see(self.loop.step, *(listener(*news) or ()))

        self._hooks.enter_context(patch(self.guarded(tell)))

    def _is_ours(self) -> bool:
        """Return whether the calling thread is known to belong to the loop."""
        return self._finder.owns_thread() or self._tracing.follows_this_thread()

    def _on_fault(self, error: Exception) -> None:
        """Log an exception in one of gradwalk's own hooks, and stop watching."""
        self.log.gaps.setdefault(WatchGap.FAULT, first_line(error))
        if not self._has_stopped:
            with contextlib.suppress(Exception):
                self._stop()
                self._listener.on_look()

    def _stop(self) -> None:
        """Make the hooks do nothing from now on, and close the trace."""
        self._has_stopped, self.guard.is_idle = True, True
        self._tracing.switch_off()

    def _update_log(self) -> None:
        """Copy what the observer has counted into the log, without waiting for a device."""
        is_up_to_date = self._observer.catch_up(False)
        self.loop.roster.copy_timelines()
        for update in self.loop.events.log_is_read:
            self.log.see(self.loop.step, *update())
        if is_up_to_date:
            self.loop.roster.forget_gone()

    def _conclude(self, error: BaseException | None, has_died: bool) -> None:
        """Diagnose the error that ended the program, if any, and complete the log."""
        if error is not None and self.log.crash is None:
            self.log.crash = crash.of_ddp_error(error, self.loop, self._tracing.last_pass)
            if not self.log.seen(errors.Raised):
                self.log.crash = self.log.crash or crash.outside_engine(error, self.loop)
        self._conclude_so_far(has_died)
        self._observer.history.end_step()
        self._norms.copy_to_log()

    def _conclude_so_far(self, has_died: bool = False) -> None:
        """Wait for the devices where that is allowed, and log the checks' last entries."""
        self._observer.catch_up(may_read_devices())
        self._report_non_finite(None)
        self.loop.roster.is_after_training = True
        for check in self._checks:
            self.log.see(self.loop.step, *check.at_end(has_died))
        self.loop.roster.is_after_training = False  # another process group may follow
        self.loop.read(self.loop.step)
        self._update_log()

    # Changes.

    def _notice_changes(self, optimizer: Optimizer | None = None) -> None:
        """Tell the clock of the changes that the observer's last hook has found."""
        clock, is_traced = self.clock, self._tracing.is_on
        for change, is_urgent in self._observer.changes():
            if change == C.NEW_GRAPH:
                is_urgent = is_traced and clock.awaits_graph
            elif change < len(Condition):
                is_urgent = is_urgent or is_traced  # only switching the trace on is limited
            if not clock.notice(change, is_urgent):
                if optimizer and change > C.NEW_GRAPH:  # higher numbers stand for new weights
                    self.log.gaps[WatchGap.NEW_WEIGHTS] = ""
            elif change == C.NEW_GRAPH:
                clock.await_graph(not is_traced)
            elif optimizer and (handle := self._handle_for(optimizer)):
                clock.expect(handle, has_changed=True)

    def _follow_clock(self) -> None:
        """Switch tracing on or off as the clock says, and announce a look that has ended.

        It does nothing while a pass or a step is under way.
        """
        clock, tracing = self.clock, self._tracing
        if not tracing.is_between_steps or patches.in_backward():
            return
        has_look_ended = self._is_in_look and not clock.is_judging
        self._is_in_look = clock.is_judging
        if has_look_ended:
            for at_end_of_look in self.loop.events.look_ends:
                self.log.see(self.loop.step, *at_end_of_look())
            self.loop.read(self.loop.step)
        if clock.is_tracing and not tracing.is_on:
            tracing.switch_on()
        elif tracing.is_on and not clock.is_tracing:
            tracing.switch_off()
        if has_look_ended:
            self.looks += 1
            self._listener.on_look()

    def _report_non_finite(self, call: BackwardCall | None) -> None:
        """Tell the checks of each NaN or Inf that the observer has found in an untraced step.

        A trace has its own, better way to find the origin, unless the values came too late for it.
        """
        for event in self._observer.take_non_finite():
            if not self._tracing.has_seen_step(event.step):
                self._tracing.discover()
                for listener in self.loop.events.non_finite:
                    listener(event, call)

    # Backward passes.

    def _before_engine(self, call: BackwardCall) -> Ending | None:
        """Observe the start of a backward() or autograd.grad(). Return what to call at its end."""
        if self.guard.is_nested or (self._tracing.is_on and frameworks.is_inferring_shapes()):
            return None  # it is a check's own pass, or a dry run
        if not self.threads:
            self._listener.on_first_pass()
        self.threads.add(threading.get_ident())
        for listener in list(self.loop.events.each_call):
            listener(call)
        try:
            is_pass = self._observer.before_pass(*call, self._is_ours())
        except ValueError:  # inside a transform, which hides the graph
            is_pass = False
        if is_pass and self._observer.has_news():
            self._notice_changes()
            if not self._tracing.is_on and self._observer.has_bad_loss:
                self._tracing.discover()
                for on_non_finite in self.loop.events.non_finite:
                    on_non_finite(None, call)
            self._report_non_finite(None)
        if not self._tracing.is_on:
            return functools.partial(self._after_untraced_pass, call, is_pass, [])
        return self._before_traced_call(call, is_pass)

    def _before_traced_call(self, call: BackwardCall, is_pass: bool) -> Ending:
        """Prepare a call of the engine while tracing is on. Return what to call at its end."""
        foreseen, probed = errors.foresee(call, self.loop), self._tracing.before_pass(call)
        endings = [ending for each in self.loop.events.traced_call if (ending := each(call))]
        if is_pass:  # only now have the optimizers been searched for
            has_optimizer = self.log.steps or self.loop.roster.optimizers()
            self._observer.history.counts_passes = not has_optimizer

        def after_call(error: BaseException | None) -> None:
            if error is None:
                for ending in endings:
                    self.log.see(self.loop.step, *ending())
            if is_pass:
                self._observer.after_pass(error is None)
            if probed:
                self._tracing.after_pass(probed, error)
            self._after_call(call, foreseen, error)

        return self.guarded(after_call)

    def _after_pass(
        self, call: BackwardCall, is_pass: bool, foreseen: list[Fault], error: BaseException | None
    ) -> None:
        """Finish an untraced call of the engine, and count it if it was a training pass."""
        if is_pass:
            self._observer.after_pass(error is None)
            if error is None:
                self.log.passes += 1
                self.clock.after_pass()
        self._after_call(call, foreseen, error)

    def _after_call(
        self, call: BackwardCall, foreseen: list[Fault], error: BaseException | None
    ) -> None:
        """Do what follows every call of the engine, traced or not."""
        log = self.log
        if error is not None:
            return self._after_error(error, call, foreseen)
        if log.crash or errors.Raised in log.entries:
            log.forget_error(errors.Raised)  # the program has caught it, and gone on
        if self._observer.has_news():
            self._report_non_finite(call)
        if self.clock.is_tracing or self._tracing.is_on:
            self._follow_clock()
        if not log.steps:
            self._listener.on_step()

    def _after_error(self, error: BaseException, call: BackwardCall, foreseen: list[Fault]) -> None:
        """Diagnose an error that the engine has raised, and log it in place of any earlier one."""
        self._errors += 1
        if self._errors > _MAX_DIAGNOSED_ERRORS or not self._is_ours():
            return
        self.log.forget_error(errors.Raised)
        roster, leaves = self.loop.roster, C.GraphQuery(find_endpoints(call.outputs)).leaves()
        step = roster.next_step(map(roster.weight_of, leaves))
        self.log.see(step, *errors.diagnose(error, call, foreseen, self.loop))
        self.log.crash = crash.of_engine_error(error, call, self.loop, self._finder)

    # Optimizers.

    def _handle_for(self, optimizer: Optimizer) -> OptimizerHandle | None:
        """Return the optimizer's handle, adding the optimizer to the roster if it is new.

        Return None for an optimizer that has nothing to do with the loop.
        """
        roster = self.loop.roster
        if handle := roster.handle_of(optimizer):
            return handle
        if not optimizers.is_built(optimizer):
            return None
        if not self._finder.accepts(optimizer, self._is_ours()):
            return None
        self._tracing.on_new_weights()
        return roster.add_optimizer(optimizer)

    def _on_new_group(self, optimizer: Optimizer) -> None:
        """Add an optimizer's new parameters to the roster, and start a look if one is allowed."""
        is_known = self.loop.roster.handle_of(optimizer) is not None
        # A loop may make an optimizer at every step. Its weights are observed all the same.
        if not (is_known or self.clock.notice("new optimizer")):
            return
        if handle := self._handle_for(optimizer):
            self.loop.roster.add_optimizer(optimizer)
            self._tracing.on_new_weights()
            self.clock.notice("new group", is_urgent=is_known)
            if self.log.passes:
                self.clock.expect(handle)
            self._follow_clock()

    def _observe_step_once(self, optimizer: Optimizer) -> None:
        """Observe a step, unless it is part of a step of a wrapper or a subclass."""
        thread, passes = threading.get_ident(), self._observer.passes()
        step = self._outer_steps.get(thread)
        outer = step.optimizer() if step and step.passes == passes else None
        if step and outer is not None and optimizers.holds_all_of(outer, optimizer):
            self._steps[id(optimizer)] = step.number
            return
        self._observe_step(optimizer)
        if outer is None and (number := self._steps.get(id(optimizer))):
            self._outer_steps[thread] = _OuterStep(weakref.ref(optimizer), number, passes)

    def _observe_step(self, optimizer: Optimizer) -> None:
        """Show a step to the C++ observer, and keep its number if it belongs to the loop."""
        handle = self.loop.roster.handle_of(optimizer)
        adopts = handle is not None or self._finder.accepts_all(self._is_ours())
        groups = vars(optimizer).get("param_groups")
        if type(groups) is list and (observed := self._observer.step(groups, adopts)):
            self._steps[id(optimizer)], self._tracing.observed_since = observed
            if self._observer.has_news():
                self._notice_changes(optimizer)
                self._report_non_finite(None)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Observe a step that is about to run, and call the checks that are due at it."""
        has_closure = False
        if len(args) > 1 or kwargs:  # the first argument is the optimizer
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._steps.pop(id(optimizer), None)  # the last one may have raised
        if not has_closure:  # a closure's passes are yet to come, so `_after_step` observes it
            self._observe_step_once(optimizer)
        is_judged, events = self.clock.is_judging, self.loop.events
        handle = self._handle_for(optimizer) if is_judged else self.loop.roster.handle_of(optimizer)
        number = self._steps.get(id(optimizer), 0)
        if not number and handle:
            number = handle.steps + 1
        is_checkup = not is_judged and handle is not None and is_milestone(number)
        if events.each_step and not patches.in_backward() and not handle:
            handle = self._handle_for(optimizer)
        if handle and (is_judged or is_checkup or events.each_step):
            step = OptimizerStep(number, handle, optimizer, self.loop.roster)
            if is_judged:
                self._tracing.judge_step(step, has_closure)
            if not patches.in_backward():
                for listener in list(events.each_step):
                    self.log.see(number, *listener(step))
            if is_checkup:
                for check in self._checks:
                    self.log.see(number, *check.checkup(step))
                if len(self.loop.batch):
                    self.loop.read(number)
        if self._tracing.is_on and not has_closure:
            self._tracing.before_update(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Count a step that has run, in the log and the clock, and tell the listener."""
        log, tracing, thread = self.log, self._tracing, threading.get_ident()
        outer = self._outer_steps.get(thread)
        if outer and outer.optimizer() is optimizer:
            del self._outer_steps[thread]
        if id(optimizer) not in self._steps and (len(args) > 1 or kwargs):
            self._observe_step(optimizer)
        number = self._steps.pop(id(optimizer), None)
        handle = self.loop.roster.handle_of(optimizer)
        if number:
            self._observer.after_step()
        elif handle and not log.passes:  # as when a scheduler is wound forward
            log.idle_steps += 1
        is_logged = False
        if tracing.is_on or not tracing.is_between_steps:
            is_logged = tracing.after_step(optimizer, handle, number)
        if not number:
            return
        if not is_logged and not (handle and handle.stepped_after == log.passes):
            log.steps, log.stepped_after = max(log.steps, number), log.passes
            if handle:
                handle.steps, handle.stepped_after = number, log.passes
            self.clock.after_step(handle, number)
        self.loop.step = number + 1
        if self.clock.is_tracing or tracing.is_on:
            self._follow_clock()
        self._listener.on_step()
