"""Audit the first optimizer steps of a training loop, then get out of its way."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwalk._arguments import find_endpoints
from gradwalk._diagnosis import optimizers, outcome
from gradwalk._diagnosis.findings import Ignore
from gradwalk._diagnosis.history import History
from gradwalk._diagnosis.subjects import check_model, parameters_of
from gradwalk._program import Program, live_optimizers
from gradwalk._report.report import Report
from gradwalk._torch.compiler import uncompiled
from gradwalk._torch.hooks import before_backward
from gradwalk._trace import Trace, paused, recorder_of

if TYPE_CHECKING:
    from typing_extensions import Self

#: About 100 MB. A program that never runs backward fills the trace, which then costs nothing more.
_MAX_OPS = 2_000_000
#: Watching ends after this many backward passes, even if no optimizer has stepped.
_MAX_PASSES = 1024
#: ... or once one optimizer has made this many times its steps while another has not.
_PATIENCE = 10
#: How many calls of autograd.grad are remembered between a backward pass and a step.
_MAX_GRAD_CALLS = 4


class Watch:
    """Watches a training loop from `__enter__` until its steps are taken, or `__exit__`.

    With no `model`, it finds the program's own.
    """

    def __init__(
        self,
        model: nn.Module | None,
        given: list[Optimizer] | None,
        steps: int,
        ignore: Ignore,
    ) -> None:
        self._model, self._given, self._steps = model, given, steps
        self._program: Program | None = None
        self._history, self._ignore = History(), ignore
        self._hooks, self._step_hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._grad_calls = collections.deque[tuple[Any, Any]](maxlen=_MAX_GRAD_CALLS)
        self._trace: Trace | None = None
        self._home: tuple[int, int] | None = None  # process and thread
        self._final: Report | None = None

    @property
    def report(self) -> Report:
        """The findings so far; after the last watched step, the final ones."""
        if self._final is not None:
            return self._final
        is_given = self._model is not None
        return Report(outcome.of_all_steps(self._history, self._ignore, judges_unheld=is_given))

    def __enter__(self) -> Self:
        if self._home:
            raise RuntimeError("A watch runs once. Call gradwalk.watch() again for another.")
        self._home = os.getpid(), threading.get_ident()
        self._trace = Trace(_MAX_OPS).__enter__()
        self._hooks.callback(self._close_trace)
        self._hooks.enter_context(before_backward(self._guarded(self._on_engine)))
        for register, action in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._on_step),
        ):
            self._step_hooks.enter_context(register(self._guarded(action)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()
        self._step_hooks.close()  # not sooner: torch is iterating over them when a step ends

    def _close_trace(self) -> None:
        if self._trace is not None:
            self._trace.__exit__()
            self._trace = None

    def _end(self) -> None:
        if self._final is not None:
            return
        self._hooks.close()
        self._final = self.report
        self._history.forget_tensors()
        self._grad_calls.clear()
        self._program = self._model = self._given = None
        self._on_end(self._final)

    def _on_end(self, report: Report) -> None:
        """For a subclass that has something to do with the final report."""

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        """A fault here must not take the program down."""

        @uncompiled
        def hook(*args: Any) -> None:
            if self._final is not None or (os.getpid(), threading.get_ident()) != self._home:
                return
            try:
                with paused():
                    action(*args)
            except Exception as error:
                self._history.fault = (
                    f"gradwalk stopped watching after a fault of its own: {error!r}"
                )
                with contextlib.suppress(Exception):
                    self._end()

        return hook

    def _on_engine(
        self, outputs: tuple[Any, ...], inputs: tuple[Any, ...], fills_grad: bool
    ) -> None:
        """A call of autograd.grad trains only if no backward pass follows it before the step."""
        if fills_grad:
            self._grad_calls.clear()
            self._on_backward(outputs, inputs)
        elif any(isinstance(tensor, nn.Parameter) for tensor in inputs):
            self._grad_calls.append((outputs, inputs))

    def _on_backward(self, outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        history, recorder = self._history, recorder_of(self._trace)
        assert self._trace is not None and recorder is not None
        if not history.passes:
            history.optimizers = list(self._given or live_optimizers())
        if self._model is not None:
            models, parameters = [self._model], parameters_of(self._model)
            strays = optimizers.strays(parameters, self._given or ())
        else:
            self._program = self._program or Program(history.optimizers, recorder.modules())
            models, parameters = self._program.models, self._program.parameters()
            strays = self._program.strays(parameters)
        history.enrol(parameters, strays)
        history.add_pass(find_endpoints(outputs), inputs, recorder, models)
        if history.passes >= _MAX_PASSES:
            self._end()
        elif self._trace.truncated:  # as after a long evaluation; the next pass gets a whole one
            self._close_trace()
            self._trace = Trace(_MAX_OPS).__enter__()

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        while self._grad_calls:
            self._on_backward(*self._grad_calls.popleft())
        self._history.look_at_grads(optimizer)

    def _on_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        history = self._history
        if not history.passes:  # as when a scheduler is wound forward
            history.idle_steps += 1
            return
        if not any(optimizer is known for known in history.optimizers):
            held = optimizers.held_ids(*history.optimizers)
            if self._given is not None and held.isdisjoint(optimizers.held_ids(optimizer)):
                return
            history.optimizers.append(optimizer)
            self._program = None  # it may train another model
        history.add_step(optimizer)
        # Else all that had a gradient would seem to feed the next loss, through the new weights.
        if self._trace and (recorder := recorder_of(self._trace)):
            for _, tensor in optimizers.held_by([optimizer]):
                recorder.forget(tensor)
        fewest, most = history.steps()
        if fewest >= self._steps or most >= self._steps * _PATIENCE:
            self._end()


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int = 3,
    ignore: str | Iterable[str] = (),
) -> Watch:
    """Audit the first `steps` optimizer steps inside a `with` block. The result is `.report`.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with gradwalk.watch(model, optimizer) as w:
    ...     for _ in range(5):
    ...         model(torch.ones(2)).backward()
    ...         optimizer.step()
    >>> w.report.ok
    True

    A parameter fails if it gets a gradient in none of those steps; one that gets it in only some
    has a note. After them all tracing is off. Without `optimizer`, it finds the model's own.
    """
    check_model(model)
    if isinstance(steps, bool) or not isinstance(steps, int):
        raise TypeError(f"steps is of type {type(steps).__name__}. Pass an int of at least 1.")
    if steps < 1:
        raise ValueError(f"steps is {steps}. Pass an int of at least 1.")
    return Watch(model, optimizers.listed(optimizer), steps, Ignore(ignore))
