"""Hear of each pass and step of a training loop, and log those that the schedule asks for."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwalk._debug.checks import errors
from gradwalk._debug.checks.check import Check, Loop, is_later_look
from gradwalk._debug.checks.judgement import CHECKS
from gradwalk._debug.checks.kept_graphs import LongForwards
from gradwalk._debug.evidence import frameworks, optimizers
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.log.log import Gap, Log, Sighting
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Holder
from gradwalk._debug.report.names import first_line
from gradwalk._debug.session import crash
from gradwalk._debug.session.finders import Finder
from gradwalk._debug.session.guard import Guard
from gradwalk._debug.session.schedule import MAX_WAKES, Schedule
from gradwalk._debug.session.watching import Watching
from gradwalk._debug.torch_ import patches
from gradwalk._debug.torch_.patches import BackwardCall, Ending
from gradwalk._walk.arguments import find_endpoints
from gradwalk._walk.load import C, extension

#: A program may catch the same error in a loop.
_MAX_DIAGNOSED_ERRORS = 16
#: While the watch rests, no pass reads the batch.
_MAX_UNREAD = 256


class Phase(enum.Enum):
    NEW = enum.auto()
    WATCHING = enum.auto()  # it traces, and logs each pass and step
    RESTING = enum.auto()  # it listens for new weights and for errors, and looks now and then
    ENDED = enum.auto()


class Listener:
    """What a host may want to hear of. These are called inside the Session's hooks."""

    def on_pass(self) -> None:
        """The program is about to run the engine."""

    def on_step(self) -> None:
        pass

    def on_rest(self) -> None:
        """The watched steps are over, or a fault has ended them."""


class Session:
    """Unless it `shares_trace`, calls such as `explain` answer as they would unwatched."""

    def __init__(
        self,
        finder: Finder,
        schedule: Schedule,
        listener: Listener | None = None,
        shares_trace: bool = True,
    ) -> None:
        self.log = Log(watches_all=schedule.steps is None, extras=schedule.extras)
        self.phase = Phase.NEW
        self.guard = Guard(self._on_fault)
        self._finder, self._schedule, self._listener = finder, schedule, listener or Listener()
        self._shares_trace = shares_trace
        self._watching: Watching | None = None
        self.loop = Loop(self.log, Roster(self.log), self._recorders)
        self._checks = [check(self.loop) for check in CHECKS]
        self._hooks = contextlib.ExitStack()
        self._long_forwards = LongForwards(self._guarded(self._in_long_forward))
        self._errors = 0
        self._is_looking = False  # a later look is due
        self._step = 1  # the next of the optimizer that stepped last

    def begin(self) -> None:
        extension()  # if it cannot be built, raise before any hook is in place
        self._finder.begin(self.log, self.loop.roster)
        self._wake(None, is_traced=True)
        hook, guarded = self._hooks.enter_context, self._guarded
        hook(patches.around_backward(guarded(self._before_engine)))
        hook(patches.around_steps(guarded(self._before_step), guarded(self._after_step)))
        hook(patches.after_new_group(self.notice))
        hook(patches.after_empty_grad(guarded(self._on_empty_grad)))
        hook(patches.after_eval(guarded(self._on_eval)))
        if self.log.extras.verify:
            hook(patches.before_functions(guarded(self._before_function)))
        for check in self._checks:
            check.begin(self._hooks)

    def end(self, error: BaseException | None = None, has_died: bool = False) -> None:
        """The program is over, by `error` if there is one. The hooks stay, and do nothing."""
        self._guarded(self._conclude)(error, has_died or error is not None)
        self.log.has_ended = True
        self._stop()

    def close(self, error: BaseException | None) -> None:
        """End, and take the hooks off. Not inside a step, when torch iterates over them."""
        with self._hooks:
            self.end(error)
        del self._finder  # with any model that it was given
        # If another thread closed the trace, this one still has its callback.
        C.set_traces_of_thread(C.traces_of_thread())

    def look_now(self) -> None:
        """Bring the log up to date, between two steps."""
        self._guarded(self._look)([])

    def notice(self, optimizer: Optimizer) -> None:
        """It has been given parameters."""
        self._guarded(self._on_new_group)(optimizer)

    def _guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        def unless_ended(*args: Any) -> Any:
            return None if self.phase is Phase.ENDED else action(*args)

        return functools.partial(self.guard, unless_ended)

    def _on_fault(self, error: Exception) -> None:
        self.log.gaps.setdefault(Gap.FAULT, first_line(error))
        if self.phase is not Phase.ENDED:
            with contextlib.suppress(Exception):
                self._stop()
                self._listener.on_rest()

    def _recorders(self) -> list[C.Recorder]:
        return self._watching.recorders() if self._watching else []

    def _tell(self, hook: Callable[[Check], Iterable[Sighting]]) -> None:
        for check in self._checks:
            self.log.see(self._step, *hook(check))

    # Phases.

    def _wake(self, reason: Holder | None, is_traced: bool) -> None:
        """`is_traced`: the next forward pass has yet to begin."""
        self._schedule.wake(self.log, reason)
        self._watching = Watching(
            self.loop, self._checks, self._finder, self._schedule, self._shares_trace
        )
        self._watching.begin(is_traced)
        self._long_forwards.begin(self.loop.recorder)
        self.phase = Phase.WATCHING

    def _rest(self) -> None:
        self._tell(lambda check: check.at_rest())
        self._close_trace()
        self.phase, self._is_looking = Phase.RESTING, True

    def _stop(self) -> None:
        self.phase = Phase.ENDED
        self._close_trace()

    def _close_trace(self) -> None:
        watching, self._watching = self._watching, None
        if watching:
            watching.close()
        self._long_forwards.begin(None)

    def _conclude(self, error: BaseException | None, has_died: bool) -> None:
        self.log.catch_up()
        if error is not None and self.log.crash is None:
            last_pass = self._watching.last_pass if self._watching else None
            self.log.crash = crash.of_ddp_error(error, self.loop, last_pass)
            if not self.log.seen(errors.Raised):
                self.log.crash = self.log.crash or crash.outside_engine(error, self.loop)
        if self._watching:
            self._tell(lambda check: check.at_rest())
        self._tell(lambda check: check.at_end(has_died))
        self.loop.read(self._step)

    def _rest_if_done(self, holder: Holder | None) -> None:
        if (
            self._watching
            and self._watching.is_between_steps
            and self._schedule.is_done(self.log, holder)
        ):
            self.loop.read(self._step)
            self._rest()
            self._listener.on_rest()

    def _wake_if_new(self, holder: Holder, optimizer: Optimizer, has_new_group: bool) -> None:
        schedule = self._schedule
        if schedule.wakes > MAX_WAKES:
            return
        if schedule.has_news(self.log, self.loop.roster, holder, optimizer, has_new_group):
            schedule.wakes += 1
            if schedule.wakes > MAX_WAKES:
                self.log.gaps[Gap.NEW_WEIGHTS] = ""
            else:
                self._wake(holder if holder.steps else None, is_traced=False)
                schedule.expect(holder)

    def _look(self, outputs: object) -> None:
        self._tell(lambda check: check.later_pass(find_endpoints(outputs)))
        self.loop.read(self._step)

    # Backward passes.

    def _before_engine(self, call: BackwardCall) -> Ending | None:
        if self.guard.is_nested or (self._watching and frameworks.is_inferring_shapes()):
            return None  # it is a check's own pass, or a dry run
        self._listener.on_pass()
        self._long_forwards.begin(None)
        for check in self.loop.each_step:
            check.at_each_call(call)
        watching, foreseen, observer, endings = self._watching, [], None, []
        if watching:
            foreseen, observer = errors.foresee(call, self.loop), watching.before_pass(call)
            endings = [ending for check in self._checks if (ending := check.around_call(call))]
        elif self._is_looking and call.fills_grad:
            self._is_looking = False
            self._look(call.outputs)

        def after_engine(error: BaseException | None) -> None:
            if error is None and (self.log.crash or errors.Raised in self.log.sightings):
                self.log.forget_error(errors.Raised)  # the program has caught it, and gone on
            for ending in endings if error is None else ():
                self.log.see(self._step, *ending())
            if watching and observer:
                holder = watching.after_pass(observer, error)
                self._rest_if_done(holder)
            self._long_forwards.begin(self.loop.recorder)
            if error is not None:
                self._after_error(error, call, foreseen)

        if watching or self.log.crash or errors.Raised in self.log.sightings:
            return self._guarded(after_engine)
        return lambda error: None if error is None else self._guarded(after_engine)(error)

    def _after_error(self, error: BaseException, call: BackwardCall, foreseen: list[Fault]) -> None:
        self._errors += 1
        if self._errors > _MAX_DIAGNOSED_ERRORS or not self._is_ours():
            return
        self.log.forget_error(errors.Raised)
        roster, leaves = self.loop.roster, C.GraphQuery(find_endpoints(call.outputs)).leaves()
        self._step = roster.next_step(map(roster.weight_of, leaves))
        self._tell(lambda check: check.after_error(error, call, foreseen))
        self.log.crash = crash.of_engine_error(error, call, self.loop, self._finder)

    def _is_ours(self) -> bool:
        """Whether the calling thread is known to belong to the loop."""
        return self._finder.owns_thread() or any(
            r in C.traces_of_thread() for r in self._recorders()
        )

    def _on_empty_grad(self, tensor: Tensor) -> None:
        if self._watching:
            self._tell(lambda check: check.on_empty_grad(tensor))

    def _on_eval(self, module: object) -> None:
        if not patches.in_backward() and self._is_ours():
            self._long_forwards.on_eval(self.loop.recorder)

    def _in_long_forward(self, recorder: C.Recorder) -> None:
        for check in () if self.guard.is_nested else self._checks:
            check.in_long_forward(recorder)

    def _before_function(self, function: Any, arguments: tuple[Any, ...]) -> None:
        if self._watching and not patches.in_backward() and self._is_ours():
            self._tell(lambda check: check.before_function(function, arguments))

    # Optimizers.

    def _holder(self, optimizer: Optimizer) -> Holder | None:
        """None for an optimizer that has nothing to do with the loop."""
        roster = self.loop.roster
        if holder := roster.holder_of(optimizer):
            return holder
        if not optimizers.is_built(optimizer) or not self._finder.accepts(
            optimizer, self._is_ours()
        ):
            return None
        holder = roster.add_optimizer(optimizer)
        if self._watching:
            self._watching.add_optimizer(holder)
        return holder

    def _on_new_group(self, optimizer: Optimizer) -> None:
        if holder := self._holder(optimizer):
            self.loop.roster.add_optimizer(optimizer)
            holder.has_new_group = True
            if self._watching is None:
                self._wake_if_new(holder, optimizer, has_new_group=True)
            if self._watching:
                self._watching.add_optimizer(holder)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        holder = self._holder(optimizer)
        if holder and not patches.in_backward():
            for check in list(self.loop.each_step):
                check.at_each_step(holder, optimizer)
            if len(self.loop.batch) > _MAX_UNREAD:
                self.loop.read(self._step)
        if holder and self._watching:
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._watching.before_step(holder, optimizer, has_closure)
        elif holder and is_later_look(holder.steps):
            self._tell(lambda check: check.later_step(holder, optimizer))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        holder = self.loop.roster.holder_of(optimizer)
        if holder is None:
            return
        holder.calls += 1
        if self._watching:
            if self._watching.after_step(holder):
                self._rest_if_done(holder)
        else:
            holder.steps += 1
            self._is_looking |= is_later_look(holder.steps) or is_later_look(holder.calls)
            self._wake_if_new(holder, optimizer, has_new_group=False)
        self._step = holder.steps + 1
        if not patches.in_backward() and self.log.passes:
            self._long_forwards.begin(self.loop.recorder)
        self._listener.on_step()
