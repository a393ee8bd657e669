"""Audit the first steps of each optimizer in a training loop, and stay out of its way between."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from gradwalk._causes.findings import Ignore
from gradwalk._causes.rules import unapplied
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import optimizers
from gradwalk._evidence.arguments import Endpoint, find_endpoints
from gradwalk._evidence.case import Evidence
from gradwalk._evidence.faults import Fault
from gradwalk._evidence.subjects import check_model
from gradwalk._extension.load import C, extension
from gradwalk._report.errors import first_line
from gradwalk._report.report import Report
from gradwalk._torch import flags, frames, patches
from gradwalk._torch.compiler import uncompiled
from gradwalk._torch.patches import BackwardCall
from gradwalk._trace import RollingTrace, paused
from gradwalk._watch import summary
from gradwalk._watch.checks import Checks
from gradwalk._watch.hosts import OwnVariables
from gradwalk._watch.loop_history import LoopHistory
from gradwalk._watch.parameter_history import ParameterHistory
from gradwalk._watch.passes import CallSite, GradCall, Pass
from gradwalk._watch.program import KnownOptimizer, Program

if TYPE_CHECKING:
    from typing_extensions import Self

DEFAULT_STEPS = 3
#: About 100 MB. A trace that is full starts again.
_MAX_OPS = 2_000_000
#: With every step watched, it starts again at the first step after this many.
_OPS_BETWEEN_STEPS = 20_000
#: The watch rests after this many backward passes, even if no optimizer has stepped.
_MAX_PASSES = 1024
#: ... or once one optimizer has taken this many times its steps while another has not.
_PATIENCE = 10
#: How often it wakes for new parameters. A loop may make some for every sample, as an attack does.
_MAX_WAKES = 100
#: How many calls of autograd.grad are remembered between a backward pass and a step.
_MAX_GRAD_CALLS = 4
#: A program may catch the same error in a loop.
_MAX_DIAGNOSED_ERRORS = 16


class Watch:
    """Watches a training loop from `__enter__` to `__exit__`. With no `model`, it finds the loop's.

    While it is *awake*, it traces and judges each backward pass. Once every optimizer has had its
    steps it *rests*, and only listens for an optimizer with parameters that it has not judged.
    """

    def __init__(
        self,
        model: nn.Module | None,
        given: list[Optimizer] | None,
        steps: int | None,
        ignore: Ignore,
    ) -> None:
        self._program, self._history = Program(model, given), LoopHistory(steps)
        self._ignore = ignore
        self._lock = threading.RLock()  # passes and steps may come from several threads
        self._process = self._thread = 0
        self._listening, self._awake = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_awake = self._has_ended = False
        self._wakes = self._passes_at_wake = 0
        self._awaited: KnownOptimizer | None = None  # its step woke the watch
        self._trace: RollingTrace | None = None
        self._recorder_of_last_pass: C.Recorder | None = None
        self._running: list[Pass] = []
        self._sites: dict[Hashable, CallSite] = {}
        self._frozen: dict[ParameterHistory, Verdict] = {}
        self._grad_calls = collections.deque[GradCall](maxlen=_MAX_GRAD_CALLS)
        self._passes_before_step = self._errors = 0
        self._checks = Checks(self._program)
        self._unrelated = weakref.WeakSet[Optimizer]()  # so that their steps stay cheap

    @property
    def report(self) -> Report:
        """The findings so far."""
        with self._lock:
            with paused():
                found = self._checks.failures(self._has_ended), self._checks.warnings()
            return Report(summary.of_all_steps(self._history, self._program, self._ignore, *found))

    @property
    def _recorder(self) -> C.Recorder | None:
        return self._trace.recorder if self._trace else None

    def __enter__(self) -> Self:
        if self._process:
            raise RuntimeError("A watch runs once. Call gradwalk.watch() again for another.")
        extension()  # if it cannot be built, raise before any hook is in place
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._wake()
        self._recorder_of_last_pass = self._recorder
        listen, guarded = self._listening.enter_context, self._guarded
        listen(patches.around_steps(guarded(self._before_step), guarded(self._after_step)))
        listen(patches.after_new_group(guarded(self._on_new_group)))
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        with self._lock:
            if not self._is_awake and (call := patches.call_that_raised(error)):
                self._guarded(self._diagnose)(call, error, [])
            self._guarded(self._checks.finish)(error is not None)
            self._end()
            self._listening.close()
        # If another thread closed the trace, this one still has its callback.
        C.set_traces_of_thread(C.traces_of_thread())

    def _guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Hides a hook from traces, profiles and the compiler, and its faults from the program."""

        def run(*args: Any) -> Any:
            with self._lock, paused():
                try:
                    return None if self._has_ended else action(*args)
                except Exception as error:
                    self._note_fault(error)
                    with contextlib.suppress(Exception):
                        self._end()
                        self._on_news()

        @uncompiled
        def hook(*args: Any) -> Any:
            return C.call_unprofiled(run, *args) if os.getpid() == self._process else None

        return hook

    def _note_fault(self, error: Exception) -> None:
        self._history.fault = (
            "gradwalk stopped watching after a fault of its own "
            f"({first_line(error)}). Please report it; audit() may work meanwhile."
        )

    def _on_news(self) -> None:
        """For a subclass: the report has reached a state that is worth showing."""

    # Waking and resting.

    def _wake(self) -> None:
        self._is_awake, self._passes_at_wake = True, self._history.passes
        self._history.wake()
        self._awake.enter_context(patches.around_backward(self._guarded(self._before_backward)))
        self._awake.enter_context(patches.around_backward(self._listen_for_error))
        if not patches.in_backward():  # where the engine would take the trace's callback away again
            self._follow_this_thread()

    def _follow_this_thread(self) -> RollingTrace:
        if self._trace is None:
            self._trace = self._awake.enter_context(RollingTrace(_MAX_OPS))
            self._checks.attach(self._trace)
        self._trace.recorder.join()
        return self._trace

    def _rest(self) -> None:
        self._checks.attach(None)
        self._awake.close()
        self._is_awake, self._trace, self._awaited = False, None, None
        self._recorder_of_last_pass = None
        self._grad_calls.clear()
        self._sites.clear()
        for known in self._program.known_optimizers():
            known.is_judged = known.steps > 0

    def _end(self) -> None:
        self._has_ended = True
        self._rest()
        self._program.release()

    def _wake_if_new(self, optimizer: Optimizer, known: KnownOptimizer) -> None:
        histories = self._history.parameters
        judged = {
            id(member.subject.held)
            for member in self._program.members()
            if member.key in histories
            and histories[member.key].score.steps
            and not histories[member.key].was_frozen
        }
        if self._program.is_model_given and not self._program.trains_model(optimizer):
            known.is_judged = True
        else:
            tensors = optimizers.held_by(optimizer)
            known.is_judged = all(id(t) in judged or not t.requires_grad for t in tensors)
        known.trainable = optimizers.count_trainable(optimizer)
        if known.is_judged:
            return
        self._wakes += 1
        if self._wakes <= _MAX_WAKES:
            self._awaited = known if known.steps else None
            self._wake()
            return
        known.is_judged = True
        if self._wakes == _MAX_WAKES + 1:
            self._history.notes.append(
                f"New parameters came more than {_MAX_WAKES} times; later ones were not watched."
            )

    def _rest_if_done(self) -> None:
        history = self._history
        if self._running or not self._is_awake:
            return
        if history.steps is None:
            is_long = self._trace and self._trace.recorder.ops() > _OPS_BETWEEN_STEPS
            if self._trace and is_long and not self._sites and history.most_steps > DEFAULT_STEPS:
                self._checks.earlier_recorder = self._trace.recorder
                self._trace.restart()
                history.forget_optimizers_that_are_gone()
            return
        patience = None if self._awaited and self._awaited.get() else history.steps * _PATIENCE
        has_run_out = history.passes - self._passes_at_wake >= _MAX_PASSES
        if has_run_out or history.has_seen_enough(history.steps, patience):
            self._rest()
            self._on_news()

    # Backward passes.

    def _is_ours(self) -> bool:
        """Whether the calling thread is known to belong to the loop."""
        if not self._program.is_model_given or threading.get_ident() == self._thread:
            return True
        return self._recorder in C.traces_of_thread()

    def _listen_for_error(self, call: BackwardCall) -> Callable[[BaseException | None], None]:
        foreseen = (self._is_awake and self._guarded(self._checks.foresee)(call)) or []

        def after_engine(error: BaseException | None) -> None:
            if error is None:
                self._after_success()
            elif self._errors < _MAX_DIAGNOSED_ERRORS:
                self._errors += 1
                self._guarded(self._diagnose)(call, error, foreseen)

        return after_engine

    def _after_success(self) -> None:
        """An error that the program caught and survived is its own business."""
        self._checks.raised = []

    def _diagnose(self, call: BackwardCall, error: BaseException, foreseen: list[Fault]) -> None:
        if self._is_ours():
            self._checks.add_error(error, call, foreseen)

    def _before_backward(self, call: BackwardCall) -> Callable[[BaseException | None], None] | None:
        if not self._is_awake:
            return None
        if not call.fills_grad:
            # A call of autograd.grad trains only if no backward pass follows it before the step.
            if not (self._is_ours() and any(isinstance(x, nn.Parameter) for x in call.inputs)):
                return None
            self._grad_calls.append(GradCall(call))
            return self._guarded(self._grad_calls[-1].finish)
        running = self._begin_pass(call)
        if running is None:
            return None
        self._grad_calls.clear()
        running.start()
        self._checks.begin_pass(running, has_run=False)
        self._running.append(running)
        return self._guarded(functools.partial(self._after_backward, running))

    def _after_backward(self, running: Pass, error: BaseException | None) -> None:
        self._running.remove(running)
        if error is not None:
            self._history.passes -= 1
            running.cancel()
            return
        running.finish(fills_grad=True)
        self._checks.end_pass(running, self._history.passes)
        for step in running.steps:
            step()
        if running.steps and self._history.steps is None:
            self._history.add_missed_steps()
        self._rest_if_done()

    def _begin_pass(self, call: BackwardCall) -> Pass | None:
        history, program, stack = self._history, self._program, frames.stack()
        outputs = find_endpoints(call.outputs)
        if not self._is_ours():
            values = [member.subject.value for member in program.members()]
            if not any(C.reach(outputs, values, None)[0]):
                return None
        was_followed = self._recorder in C.traces_of_thread()
        recorder = self._follow_this_thread().recorder
        whole = was_followed and recorder is self._recorder_of_last_pass
        self._recorder_of_last_pass = recorder

        members = program.members()
        if is_searching := program.needs_search or not members:
            self._search(stack, recorder, outputs)
            members = program.members()
        held = optimizers.held_ids(*program.live_optimizers())
        enrolled, chosen = history.enrol(members, held), set(map(id, call.inputs))
        for parameter, subject in enrolled if chosen else ():
            parameter.left_out |= id(subject.value) not in chosen
        asked = [(p, s) for p, s in enrolled if not chosen or id(s.value) in chosen]
        history.passes += 1

        evidence = Evidence(outputs, [s for _, s in asked], recorder, whole, program.live_models())
        if is_searching and not chosen:
            self._find_unregistered(evidence, held)
        site = self._sites.setdefault(tuple((f.f_code, f.f_lineno) for f in stack), CallSite())
        return Pass(evidence, [parameter for parameter, _ in asked], site, self._frozen)

    def _search(
        self, stack: list[FrameType], recorder: C.Recorder, outputs: list[Endpoint]
    ) -> None:
        self._program.search(OwnVariables(stack), recorder.modules())

    def _find_unregistered(self, evidence: Evidence, held: set[int]) -> None:
        leaves = optimizers.other_leaves(evidence.graph, evidence.subjects)
        leaves = [leaf for leaf in leaves if id(leaf) not in held]
        labels = (self._program.other_labels.get(id(leaf)) for leaf in leaves)
        self._history.outside_models = sorted(set(filter(None, labels)))
        names: dict[int, str] = {}
        for model in self._program.live_models() if leaves else ():
            names |= optimizers.attribute_names(model)
        # A leaf that is no attribute of the model belongs to another, such as a GAN's critic.
        found, _ = unapplied.unregistered([leaf for leaf in leaves if id(leaf) in names], names)
        known = {identity.name for identity, _ in self._history.unregistered}
        self._history.unregistered += [(s.identity, v) for s, v in found if s.name not in known]

    # Optimizers.

    def _known(self, optimizer: Optimizer) -> KnownOptimizer | None:
        """None for an optimizer that has nothing to do with the loop."""
        program = self._program
        if known := program.find(optimizer):
            return known
        is_ours = self._is_ours() and not program.are_optimizers_given
        if is_ours or (optimizer not in self._unrelated and program.trains_model(optimizer)):
            return program.add(optimizer)
        self._unrelated.add(optimizer)
        return None

    def _on_new_group(self, optimizer: Optimizer) -> None:
        self._unrelated.discard(optimizer)
        if self._known(optimizer) is None:
            return
        known = self._program.add(optimizer)
        known.has_new_group = True
        if not self._is_awake:
            self._wake_if_new(optimizer, known)
        elif not self._program.is_model_given and not patches.in_backward():
            self._follow_this_thread()

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not self._is_awake or self._known(optimizer) is None:
            return
        if patches.in_backward() and self._running:
            self._history.look_at_grads(optimizer, self._running[-1].batch)
            return
        while self._grad_calls:
            earlier = self._grad_calls.popleft()
            if late := self._begin_pass(earlier.call):
                late.adopt(earlier)
                self._checks.begin_pass(late, has_run=True)
                late.finish(fills_grad=False)
                self._checks.end_pass(late, self._history.passes)
        if not self._checks.begin_step(optimizer, has_closure=_has_closure(args, kwargs)):
            return
        batch = flags.Batch()
        self._history.look_at_grads(optimizer, batch)
        batch.read()
        self._passes_before_step = self._history.passes

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        history, known = self._history, self._known(optimizer)
        if known is None:
            return
        if self._checks.end_step(optimizer):  # a loss scaler has skipped it
            return
        known.steps += 1
        if not self._is_awake:
            trainable = None if known.trainable is None else optimizers.count_trainable(optimizer)
            if trainable != known.trainable or not known.is_judged:
                self._wake_if_new(optimizer, known)
        elif patches.in_backward() and self._running:
            history.steps_in_backward = known.steps_in_backward = True
            self._running[-1].steps.append(
                functools.partial(self._add_step, optimizer, known, False)
            )
        elif history.passes == self._passes_at_wake:  # as when a scheduler is wound forward
            history.idle_steps += 1
        else:
            self._add_step(optimizer, known, history.passes != self._passes_before_step)
            self._rest_if_done()

    def _add_step(self, optimizer: Optimizer, known: KnownOptimizer, ran_closure: bool) -> None:
        stepped = self._history.add_step(optimizer, known, ran_closure)
        self._checks.add_step(optimizer, stepped, self._history.passes)
        known.trainable = optimizers.count_trainable(optimizer)
        self._sites.clear()
        # Else all that had a gradient would seem to feed the next loss, through the new weights.
        if recorder := self._recorder:
            recorder.note_step(list(optimizers.held_by(optimizer)))


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int | None = DEFAULT_STEPS,
    ignore: str | Iterable[str] = (),
) -> Watch:
    """Audit each optimizer's first `steps` steps inside a `with` block. The result is `.report`.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with gradwalk.watch(model, optimizer) as w:
    ...     for _ in range(5):
    ...         model(torch.ones(2)).backward()
    ...         optimizer.step()
    >>> w.report.ok
    True

    A parameter fails if it gets a gradient in none of those steps; one that gets it in only some
    has a note. After them all tracing is off. `steps=None` watches every step, and also finds a
    parameter that stops learning later. Without `optimizer`, it finds the model's own.
    """
    check_model(model)
    remedy = "Pass an int of at least 1, or None for every step."
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int)):
        raise TypeError(f"steps is of type {type(steps).__name__}. {remedy}")
    if steps is not None and steps < 1:
        raise ValueError(f"steps is {steps}. {remedy}")
    return Watch(model, optimizers.listed(optimizer), steps, Ignore(ignore))
