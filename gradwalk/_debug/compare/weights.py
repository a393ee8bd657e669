"""Sketch the weights and their gradients at the first steps of a run, on one rank."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.checks.check import Loop
from gradwalk._debug.compare import sketch, tolerance
from gradwalk._debug.compare.cells import Inbox, ParameterCell, own_ops
from gradwalk._debug.compare.record import RecordedParameter, RecordedStep
from gradwalk._debug.evidence import optimizers, parts, placement
from gradwalk._debug.evidence.parts import Part, Slot
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.log.log import Holding, Role
from gradwalk._debug.log.weight import Weight
from gradwalk._debug.torch_.objects import is_lazy
from gradwalk._walk.load import C


@dataclasses.dataclass
class StepCells:
    """The cells that one rank has collected for one step."""

    step: RecordedStep
    passes: int = 0
    #: By the table and the weight.
    parameters: dict[tuple[str, Weight], ParameterCell] = dataclasses.field(default_factory=dict)
    modules: Mapping[tuple[str, object], Any] = dataclasses.field(default_factory=dict)


class Weights:
    """Collects the sketches and samples of one rank's weights and their gradients."""

    def __init__(self, loop: Loop, inbox: Inbox) -> None:
        self._roster, self._inbox = loop.roster, inbox
        #: The names in these do not yet begin with their models' labels.
        self.parameters: dict[Weight, RecordedParameter] = {}
        self.starting: dict[Weight, ParameterCell] = {}
        self.optimizers: list[dict[str, Any]] = []
        self.dtypes: set[str] = set()
        self.scale: Tensor | None = None  # the factor that a GradScaler has put on the loss
        self._steps = collections.Counter[Weight]()

    def slots(self) -> dict[Weight, tuple[Subject, Slot]]:
        """Return where each weight is now kept, and sketch the starting values of new weights."""
        by_model = collections.defaultdict[Any, dict[Weight, Subject]](dict)
        for weight, subject in self._roster.everything().items():
            if weight.role is not Role.UNREGISTERED or weight.optimizer_handle:
                by_model[weight.model][weight] = subject
        found: dict[Weight, tuple[Subject, Slot]] = {}
        for model, bound in by_model.items():
            bound = {w: subject for w, subject in bound.items() if not is_lazy(subject.held)}
            module = model.get() if model else None
            slots = parts.slots_in(nn.Module() if module is None else module, [*bound.values()])
            found |= dict(zip(bound, zip(bound.values(), slots, strict=True), strict=True))
        for weight, (subject, slot) in found.items():
            if weight not in self.parameters:
                dtype = str(slot.tensor.dtype).removeprefix("torch.")
                self.parameters[weight] = RecordedParameter(
                    subject.name, subject.aliases, [*slot.shape], dtype
                )
                self.starting[weight] = self._cell(sketch.sketch, slot.part_of(slot.tensor))
        return found

    def note_graph(self, graph: C.GraphQuery) -> None:
        """Note what the tolerances depend on: the dtypes, and the ops that amplify rounding."""
        with own_ops():
            slots = self.slots()
        names = graph.ops()
        kinds = [set(filter(nodes.match, names)) for nodes in tolerance.ROUGH_NODES.values()]
        answers = graph.behind(kinds, [subject.value for subject, _ in slots.values()])
        for kind, own, is_behind in zip(tolerance.ROUGH_NODES, kinds, answers, strict=True):
            for weight, is_own_behind in zip(slots, is_behind, strict=True):
                # A reentrant checkpoint has no edge to the parameters inside it.
                is_hidden = bool(own) and graph.has_checkpoint()
                if (is_own_behind or is_hidden) and kind not in self.parameters[weight].behind:
                    self.parameters[weight].behind.append(kind)
        halves = {"Half": "float16", "BFloat16": "bfloat16"}
        self.dtypes.update(halves[name] for name in graph.dtypes() if name in halves)
        if any(slot.tensor.is_cuda for _, slot in slots.values()) and _uses_tf32(names):
            self.dtypes.add("tfloat32")

    def after_pass(self, cells: StepCells) -> None:
        """Sketch the gradients as backward has left them, with any loss scale divided out."""
        with own_ops():
            for weight, (_, slot) in self.slots().items():
                gradient = placement.accumulated_gradient(slot.tensor)
                # ZeRO reduces into buffers of its own, and leaves nothing or a local part here.
                if gradient is not None and not parts.has_zero_master(slot.tensor):
                    part = slot.part_of(gradient)
                    cells.parameters["backward", weight] = self._cell(
                        sketch.sketch, part, self.scale
                    )

    def before_step(self, optimizer: Optimizer, cells: StepCells) -> Callable[[], None] | None:
        """Record an optimizer's weights and gradients just before it steps.

        Return what to call after the step, or None if the optimizer is not one of the loop's.
        """
        handle = self._roster.handle_of(optimizer)
        if handle is None:
            return None
        settings: dict[int, int] = {}
        for group in optimizer.param_groups:
            settings |= dict.fromkeys(map(id, group["params"]), self._number_of(optimizer, group))
        # A fused optimizer is given the scale, and divides by it as it steps.
        scale = getattr(optimizer, "grad_scale", None)
        with own_ops():
            stepped = self._stepped(optimizer)
            for weight, slot in stepped.items():
                if ("gradients", weight) not in cells.parameters:
                    self._steps[weight] += 1
                    cells.step.number = max(cells.step.number, self._steps[weight])
                own = self._at_step(slot, scale, settings[id(slot.tensor)]) if slot else {}
                for table in ("gradients", "applied", "before"):
                    cells.parameters[table, weight] = own.get(table) or ParameterCell(None)

        def after_step() -> None:
            with own_ops():
                for weight, slot in stepped.items():
                    part = slot.part_of(slot.tensor) if slot else None
                    cells.parameters["after", weight] = self._cell(sketch.samples, part)

        return after_step

    def _stepped(self, optimizer: Optimizer) -> dict[Weight, Slot | None]:
        """Return where the optimizer holds each of its weights, or None where that is unknown."""
        handle, held = self._roster.handle_of(optimizer), list(optimizers.held_by(optimizer))
        assert handle is not None
        # An optimizer that steps inside backward has one weight, and may be one of thousands.
        is_known = all(self._roster.weight_of(each) in self.parameters for each in held)
        if is_known and len(held) == 1 and not hasattr(held[0], "_fsdp_flattened"):
            weight = self._roster.weight_of(held[0])
            if weight and weight.holding is Holding.ITSELF:
                return {weight: Slot(held[0], tuple(held[0].shape))}
        slots = self.slots()
        bound, tensors = self._roster.stepped_by(handle, optimizer)
        stepped: dict[Weight, Slot | None] = {}
        for weight in (weight for weight in bound if weight in slots):
            subject, slot = slots[weight]
            if weight in tensors:
                stepped[weight] = slot._replace(tensor=tensors[weight])
            elif not parts.has_zero_master(subject.held):
                stepped[weight] = None
            else:
                master = parts.slot_of_zero_master(subject.held, held)
                if master:
                    stepped[weight] = master
        return stepped

    def _at_step(self, slot: Slot, scale: Tensor | None, settings: int) -> dict[str, ParameterCell]:
        """Return one weight's cells before a step, by table. A missing gradient counts as zeros."""
        own, gradient = slot.part_of(slot.tensor), slot.tensor.grad
        if gradient is None:
            gradient = placement.accumulated_gradient(slot.tensor)
        if gradient is None:
            gradients = {"gradients": ParameterCell(own), "applied": ParameterCell(own)}
        else:
            part = slot.part_of(gradient)
            gradients = {
                "gradients": self._cell(sketch.sketch, part, scale),
                "applied": self._cell(sketch.samples, part, scale, settings),
            }
        return {"before": self._cell(sketch.samples, own), **gradients}

    def _cell(
        self,
        reduce: Callable[[Part], Tensor],
        part: Part | None,
        scale: Tensor | None = None,
        settings: int = 0,
    ) -> ParameterCell:
        """Return a cell that gets `reduce(part) / scale` when the inbox is next read."""
        cell = ParameterCell(part if C.may_run_ops() else None, settings)
        if part is not None and C.may_run_ops():
            values = reduce(part)
            self._inbox.add(cell, values if scale is None else values / scale.to(values.device))
        return cell

    def _number_of(self, optimizer: Optimizer, group: Mapping[str, Any]) -> int:
        """Return 1 + the index in `optimizers` of a group's class and settings, adding new ones."""
        kind: type = type(optimizer)
        if not kind.__module__.startswith("torch.optim"):
            # Any other optimizer is named for the class that defines its step().
            kind = next(base for base in kind.__mro__ if "step" in vars(base))
        settings = {"class": f"{kind.__module__}.{kind.__name__}"}
        for key, value in group.items():
            with contextlib.suppress(TypeError):
                if isinstance(key, str) and key not in ("params", "param_names", "class"):
                    settings[key] = _plain(value)
        if settings not in self.optimizers:
            self.optimizers.append(settings)
        return 1 + self.optimizers.index(settings)


def _plain(value: object) -> Any:
    """Return a setting as JSON can hold it, or raise a TypeError."""
    if isinstance(value, list | tuple) and len(value) <= 4:
        return list(map(_plain, value))
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return optimizers.number_in(value)
    raise TypeError


def _uses_tf32(nodes: Iterable[str]) -> bool:
    """Return whether CUDA rounds the factors of float32 products to 10 bits in this graph."""

    def allows(backend: Any, old: Any) -> bool:
        """Return whether a backend allows TF32. An older torch has only `old.allow_tf32`."""
        precision = getattr(backend, "fp32_precision", None)
        return bool(old.allow_tf32) if precision is None else precision == "tf32"

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    has_cudnn = any(name.startswith(("Convolution", "CudnnRnn", "Compiled")) for name in nodes)
    return allows(matmul, matmul) or (has_cudnn and allows(getattr(cudnn, "conv", None), cudnn))
