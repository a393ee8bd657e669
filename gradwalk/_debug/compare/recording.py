"""Record the first steps of a watched loop, and write the file."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradwalk._debug.checks.check import Hooks, Loop
from gradwalk._debug.compare import ranks, record, sketch
from gradwalk._debug.compare.activations import Activations
from gradwalk._debug.compare.cells import Inbox, own_ops
from gradwalk._debug.compare.record import Record, RecordedStep
from gradwalk._debug.compare.weights import StepCells, Weights
from gradwalk._debug.evidence import frameworks, parts
from gradwalk._debug.log.log import WatchGap
from gradwalk._debug.log.weight import Model
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.batch import may_read_devices
from gradwalk._debug.torch_.objects import own_name
from gradwalk._debug.torch_.patches import BackwardCall, Ending
from gradwalk._walk.arguments import find_endpoints
from gradwalk._walk.load import C

#: A record has this many steps, unless the user asks for more to be traced.
LEAST_STEPS = 10
#: Rank 0 waits this long for the others' parts, but only when its own loop is over.
_SECONDS_FOR_OTHER_RANKS = 60


class RunRecorder:
    """Hooks into a training loop, records its first steps, and writes the record's file.

    Call `begin` after the Session has begun, and `end` before it ends. Afterwards, `problem` says
    what went wrong, or is empty. `may_write` is called at the first backward pass, on the rank that
    would write the file.
    """

    def __init__(
        self,
        path: str,
        steps: int | None,
        loop: Loop,
        hooks: Hooks,
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        self._path = path
        self._loop = loop
        self._guarded = hooks.guarded
        self._may_write = may_write
        self._last_step = max(LEAST_STEPS, steps or 0)
        self._inbox = Inbox()
        self._weights = Weights(loop, self._inbox)
        self._activations = Activations(self._inbox, hooks.guarded)
        self._steps: list[StepCells] = []
        self._open = StepCells(RecordedStep(0))
        self._module_names: dict[int, tuple[Model, str]] = {}  # by the module's id
        self._after_steps: dict[int, Callable[[], None]] = {}  # by the optimizer's id
        self._gaps: list[str] = []
        self._exchange: ranks.Exchange | None = None
        self._own: Record | None = None  # this rank's record, once it is finished
        self._hooks, self._listening = contextlib.ExitStack(), contextlib.ExitStack()
        self._has_begun = self._is_done = False
        self.problem = "no backward pass has reached a model"

    def begin(self) -> None:
        """Install the hooks on modules, optimizers, loss scalers, clipping and backward."""
        hook, guarded = self._hooks.enter_context, self._guarded
        hook(
            patches.around_modules(
                guarded(self._before_module), guarded(self._activations.after_module)
            )
        )
        hook(patches.around_steps(guarded(self._before_step), guarded(self._after_step)))
        hook(patches.after_scaling(guarded(self._after_scaling)))
        hook(patches.after_scaler_update(guarded(self._after_scaler_update)))
        hook(patches.with_total_norm(guarded(self._before_clipping)))
        self._listening.enter_context(patches.around_backward(guarded(self._before_pass)))
        self._listening.enter_context(patches.before_group_ends(guarded(self._before_group_ends)))

    def end(self, may_wait: bool = True) -> None:
        """Write the file, unless that has been done, or another rank does it."""
        if WatchGap.FAULT in self._loop.log.gaps and not self._is_done:
            fault = self._loop.log.gaps[WatchGap.FAULT]
            self.problem = f"gradwalk had a fault of its own ({fault})"
        elif self._has_begun and not self._is_done:
            if self._own is None:
                self._finish()
            self._deliver(_SECONDS_FOR_OTHER_RANKS if may_wait else 0, is_last=True)
        self._is_done, self._activations.is_on = True, False

    def close(self) -> None:
        """Remove the hooks. Do not call this inside a step, while torch iterates over them."""
        with self._listening:
            self._hooks.close()

    def _before_group_ends(self) -> None:
        """Finish before the process group is destroyed, since the ranks' records need its store."""
        if self._exchange:
            self.end(may_wait=sys.exc_info()[1] is None)

    # Recording the steps.

    def _before_module(self, module: Any, args: Any) -> None:
        """Record a module's call. An outermost call may first close the step before it."""
        if not self._activations.is_inside_module and not patches.in_backward():
            self._close_step_if_over()
        self._activations.before_module(module, args)

    def _close_step_if_over(self) -> None:
        """Close the open step if an optimizer has stepped, it was skipped, or it is done by hand.

        This is called when the next forward or backward pass begins, because other optimizers may
        step until then.
        """
        step, passes = self._open.step, self._open.passes
        is_by_hand = passes > 0 and not self._loop.roster.optimizers()
        if (step.has_optimizer and not self._after_steps) or step.is_skipped or is_by_hand:
            self._close_step()

    def _close_step(self) -> None:
        """Store the open step and open another. Stop recording once there are enough steps."""
        cells, step = self._open, self._open.step
        step.number = step.number or len(self._steps) + 1
        step.micro_batches = max(self._activations.forwards.values(), default=cells.passes)
        cells.modules = self._activations.cells
        self._steps.append(cells)
        self._open = StepCells(RecordedStep(0))
        self._activations.begin_step()
        # If a loop makes new weights at every step, each step has the number 1. So limit the rows.
        if step.number >= self._last_step or len(self._steps) >= 8 * self._last_step:
            self._activations.is_on = False

    def _before_pass(self, call: BackwardCall) -> Ending | None:
        """Prepare for a backward pass, and return what to call after it, or None to ignore it.

        Only the graphs of the first two passes of the first two steps are inspected.
        """
        if self._is_done or frameworks.is_inferring_shapes() or frames.is_called_by_gradwalk():
            return None
        if not self._has_begun:
            self._has_begun, world = True, frameworks.world()
            self._exchange = ranks.Exchange(world) if world and world.size > 1 else None
            is_writer = not world or world.rank == 0
            if is_writer and not self._may_write():
                self._is_done, self._activations.is_on = True, False
        if self._activations.is_on and not self._activations.is_inside_module:
            self._close_step_if_over()
        graph = None
        if self._activations.is_on and len(self._steps) < 2 and self._open.passes < 2:
            with contextlib.suppress(ValueError):  # inside a transform, which hides the graph
                graph = C.GraphQuery(find_endpoints(call.outputs))
                self._weights.note_graph(graph)
        return self._guarded(functools.partial(self._after_pass, call, graph))

    def _after_pass(self, call: BackwardCall, graph: C.GraphQuery | None, error: object) -> None:
        """Record a backward pass or, once there are enough steps, try to write the file."""
        if error is not None:
            return
        if self._activations.is_on:
            if not C.may_run_ops() and not may_read_devices():
                self._gaps = ["a step ran inside the capture of a CUDA graph"]
            if graph:
                self._activations.after_graph(graph)
            if call.fills_grad:
                self._open.passes += 1
                self._weights.after_pass(self._open)
            self._note_module_names()
            self._inbox.read()
            return
        if self._own is None and not self._is_done and may_read_devices():
            self._finish()
            self._hooks.close()
        if self._own is not None:
            self._deliver(0, is_last=False)
        if self._is_done:
            self.close()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Read the gradients that an optimizer is about to apply.

        A closure runs the passes inside the step. In that case, return new arguments for the step,
        with a closure that reads the gradients when the user's has returned.
        """
        self._after_steps.pop(id(optimizer), None)  # the last step may have raised
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not self._activations.is_on:
            return None
        if not callable(closure):
            self._read_gradients(optimizer)
            return None
        read = self._guarded(functools.partial(self._read_gradients, optimizer))
        ours = functools.partial(C.call_then, lambda _: closure(), lambda _: read(), None)
        if len(args) > 1:
            return (args[0], ours, *args[2:]), kwargs
        return args, kwargs | {"closure": ours}

    def _read_gradients(self, optimizer: Optimizer) -> None:
        """Sketch an optimizer's gradients, only once in each step, and note any overflow."""
        is_first_call = id(optimizer) not in self._after_steps
        if self._has_begun and self._activations.is_on and is_first_call:
            after_step = self._weights.before_step(optimizer, self._open)
            if after_step:
                self._after_steps[id(optimizer)] = after_step
                self._open.step.has_optimizer = True
                self._note_module_names()
            overflow = getattr(optimizer, "found_inf", None)
            if overflow is not None:
                self._inbox.then(overflow.view(1), functools.partial(_set_skipped, self._open.step))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if after_step := self._after_steps.pop(id(optimizer), None):
            after_step()

    def _after_scaling(self, scaler: GradScaler) -> None:
        """Remember the loss scale, so that it can be divided out of the gradients."""
        if scaler.is_enabled():
            self._weights.scale = scaler._scale

    def _after_scaler_update(self, scaler: GradScaler) -> None:
        """Note that the step has a loss scaler, which skipped it if no optimizer has stepped."""
        if scaler.is_enabled() and self._open.passes:
            self._open.step.has_scaler = True
            self._open.step.is_skipped |= not self._open.step.has_optimizer

    def _before_clipping(self, limit: object, norm: Tensor) -> None:
        """Record the total norm that clipping was given, as a multiple of its limit."""
        step = self._open.step

        def receive(values: Sequence[float]) -> None:
            assert isinstance(limit, float | int)
            step.clipped = float(values[0]) / limit

        with own_ops():
            block = parts.block_of(norm)
            if (
                block
                and isinstance(limit, float | int)
                and 0 < limit < torch.inf
                and C.may_run_ops()
            ):
                self._inbox.then(block.values.float().reshape(1), receive)

    def _note_module_names(self) -> None:
        """Look up the names of the modules that have run, and drop those that are in no model.

        This cannot wait, since the models may be gone by the time that the record is put together.
        """
        if self._activations.modules.keys() <= self._module_names.keys():
            return
        for model, root in self._loop.roster.models().items():
            for name, module in root.named_modules():
                self._module_names.setdefault(id(module), (model, own_name(root, name)))
        for key in self._activations.modules.keys() - self._module_names.keys():
            del self._activations.modules[key]  # such as a loss function

    # Writing the file.

    def _finish(self) -> None:
        """Stop recording, build this rank's record, and send it to rank 0 if this is another."""
        if self._open.step.has_optimizer or (self._open.passes and not self._steps):
            self._close_step()
        self._close_step_if_over()
        self._activations.is_on = False
        self._inbox.read(must=True)
        self._own = self._record()
        sketch.forget_tables()
        if self._exchange:
            self._exchange.send(self._own)

    def _deliver(self, seconds: float, is_last: bool) -> None:
        """Write the file on rank 0, if the records of all other ranks arrive within `seconds`."""
        assert self._own is not None
        if self._exchange and self._exchange.rank:
            self._is_done, self.problem = True, ""
            return
        others = self._exchange.receive(seconds) if self._exchange else []
        if others is None:
            self._is_done = is_last
            self.problem = "some ranks did not send their part. Each must record, and not be killed"
            return
        self._is_done = True
        if not (self._own.steps and self._own.parameters):
            self.problem = "no backward pass has reached a model"
            return
        try:
            record.write(ranks.merged([self._own, *others]), self._path)
            self.problem = ""
        except OSError as error:
            self.problem = str(error.strerror)

    def _record(self) -> Record:
        """Put together this rank's record from the cells of all the steps."""
        weights, prefixes = self._weights, self._prefixes()
        parameters = [
            dataclasses.replace(
                own,
                name=prefixes[weight.model] + own.name,
                aliases=[prefixes[weight.model] + alias for alias in own.aliases],
            )
            for weight, own in weights.parameters.items()
        ]
        # A wrapper has the name of what it wraps. It begins first, so the inner module wins.
        by_name = {}
        for key, module in sorted(
            self._activations.modules.items(), key=lambda pair: pair[1].start
        ):
            if key in self._module_names:
                model, name = self._module_names[key]
                module.name = (prefixes[model] + name).removesuffix(".")
                by_name[module.name] = key
        arguments = dict.fromkeys(
            str(name) for cells in self._steps for table, name in cells.modules if table == "batch"
        )
        dtypes = {str(each).removeprefix("torch.") for each in self._activations.dtypes}
        whole = Record(
            ranks=1,
            dtypes=sorted(name for name in dtypes | weights.dtypes if "float" in name),
            parameters=parameters,
            modules=[self._activations.modules[key] for key in by_name.values()],
            arguments=list(arguments),
            steps=[cells.step for cells in self._steps],
            optimizers=weights.optimizers,
            gaps=self._gaps,
            tables={},
        )
        whole.tables = whole.empty_tables()
        # Weights, modules' ids and arguments' names never collide, so one dict has all the columns.
        keys = (weights.parameters, by_name.values(), arguments)
        columns: dict[object, int] = {key: n for own in keys for n, key in enumerate(own)}
        for weight, cell in weights.starting.items():
            whole.tables["weights"][0, columns[weight]] = cell.as_row()
        for row, cells in enumerate(self._steps):
            own: Mapping[tuple[str, object], Any] = {**cells.parameters, **cells.modules}  # type: ignore[dict-item]
            for (table, owner), cell in own.items():
                if owner in columns:
                    whole.tables[table][row, columns[owner]] = cell.as_row()
            if not cells.step.has_optimizer:
                whole.tables["gradients"][row] = whole.tables["backward"][row]
        return whole

    def _prefixes(self) -> dict[Model | None, str]:
        """Return each model's prefix for names: its label if names would clash, or else ""."""
        parameters = self._weights.parameters
        prefixes = collections.defaultdict[Model | None, str](str)
        if len({each.name for each in parameters.values()}) < len(parameters):
            for model in filter(None, (weight.model for weight in parameters)):
                prefixes[model] = f"{self._loop.log.models[model.number].label}."
        return prefixes


def _set_skipped(step: RecordedStep, overflows: Sequence[float]) -> None:
    """Mark the step as skipped if the loss scaler found an overflow."""
    step.is_skipped |= bool(overflows[0])
