"""Sketch what goes into and out of each module, and the gradients of those tensors.

A forward pass counts only once a gradient comes back through it. So an evaluation, and a forward
pass that is thrown away, leave no mark.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwalk._debug.compare import sketch
from gradwalk._debug.compare.cells import Inbox, ModuleCell, own_ops
from gradwalk._debug.compare.record import RecordedModule
from gradwalk._debug.evidence import frameworks, parts
from gradwalk._debug.torch_ import objects
from gradwalk._debug.torch_.patches import in_backward
from gradwalk._walk.compiler import never_compile
from gradwalk._walk.load import C

#: Past this many calls of modules in one forward pass, only the outermost is recorded. Each hook
#: gives a node a Python object, and torch overflows the stack when it frees a long chain of those.
_MOST_CALLS = 5000
_next_sequence_nr = vars(torch.autograd)["_get_sequence_nr"]
#: Nodes that may share a module's input: a residual sum cannot make that input's gradient wrong.
_HARMLESS_USERS = ("AddBackward0",)


class _Sketch(NamedTuple):
    """The sketch of the sum of a tensor's rows. The vector ends with the sum of all the squares."""

    vector: Tensor | None  # None if it could not be read, or has no rows
    rows: int
    shape: tuple[int, ...] | None  # of one row; None if it could not be read


def _sketch_of(tensor: Tensor) -> _Sketch:
    """Sketch an activation or its gradient, summed over its first dimension."""
    block = parts.block_of(tensor)
    if block is None:
        return _Sketch(None, 0, None)
    values = block.values
    if not values.numel():
        return _Sketch(None, 0, block.shape[1:])
    if not values.is_floating_point():
        values = sketch.scrambled(values)
    row = block._replace(
        values=values.sum(0, dtype=torch.float32), shape=block.shape[1:], indices=block.indices[1:]
    )
    dtype = torch.promote_types(values.dtype, torch.float32)
    squares = torch.linalg.vector_norm(values, dtype=dtype).square_().view(1).float()
    vector = torch.cat([sketch.sketch(row), squares])
    # The ranks' sketches are averaged, so one that has a part of each row must count for all.
    pieces = block.addend[1] * math.prod(row.shape) / row.values.numel()
    return _Sketch(vector if pieces == 1 else vector * pieces, len(values), row.shape)


@dataclasses.dataclass
class _Activation:
    """One tensor of a forward pass. It may be one module's output, and the input of others."""

    sketch: _Sketch | None  # None for a scalar, and in a checkpoint's second run
    sides: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # a table, a module's id


@dataclasses.dataclass
class _ForwardPass:
    """What was seen in one outermost call of a module. Only its graph's hooks keep it alive."""

    module: int
    calls: int = 0
    #: By the table and the module's id, or by "batch" and the argument's name.
    sketches: list[tuple[tuple[str, object], list[_Sketch]]] = dataclasses.field(
        default_factory=list
    )
    modules: dict[int, RecordedModule] = dataclasses.field(default_factory=dict)
    #: By the module's id: the `(sequence_nr, output_nr)` of each of its inputs, and the sequence
    #: numbers of the nodes that it made.
    uses: dict[int, tuple[list[tuple[int, int]], range]] = dataclasses.field(default_factory=dict)
    is_counted: bool = False


class _ModuleCall(NamedTuple):
    """A call of a module that has not yet returned, with the state at its start."""

    module: nn.Module
    first_node: int
    inputs: list[tuple[int, int]]
    random_state: object


class _ThreadState(threading.local):
    """The forward pass that is running on one thread."""

    def __init__(self) -> None:
        self.stack: list[_ModuleCall] = []
        self.forward: _ForwardPass | None = None
        #: The tensors that have been sketched, by id, each with its version at that time.
        self.known: dict[int, tuple[weakref.ref[Tensor], int, _Activation]] = {}


class Activations:
    """Collects the sketches of modules' inputs and outputs, and of their gradients, on one rank."""

    def __init__(
        self, inbox: Inbox, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]
    ) -> None:
        self._inbox, self._thread, self._order = inbox, _ThreadState(), itertools.count()
        self._on_gradient = guarded(self._add_gradient)
        self.is_on = True
        self.modules: dict[int, RecordedModule] = {}  # by id; they have no names yet
        self.dtypes: set[torch.dtype] = set()
        self._uses: dict[int, tuple[list[tuple[int, int]], range]] = {}
        self.begin_step()

    def begin_step(self) -> None:
        """Start new cells, and a new count of forward passes."""
        self.cells = collections.defaultdict[tuple[str, object], ModuleCell](ModuleCell)
        self.forwards = collections.Counter[int]()  # by the outermost module's id

    @property
    def is_inside_module(self) -> bool:
        """Whether a module's forward is running on this thread."""
        return bool(self._thread.stack)

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Sketch a module's inputs. An outermost call with grad enabled begins a forward pass."""
        thread = self._thread
        if not thread.stack:
            is_training = self.is_on and torch.is_grad_enabled()
            counts = is_training and not frameworks.is_inferring_shapes()
            thread.forward = _ForwardPass(id(module)) if counts else None
        forward, state = thread.forward, None
        if forward and id(module) not in self.modules and not in_backward():
            state = _random_state()
            forward.modules.setdefault(id(module), RecordedModule("", next(self._order), 0))
        inputs = self._add("input", module, _inputs(args)) if forward else []
        thread.stack.append(_ModuleCall(module, _next_sequence_nr(), inputs, state))
        if forward and len(thread.stack) == 1:
            self._add_batch(forward, module, dict(enumerate(args)))

    def after_module(self, module: nn.Module, args: Any, kwargs: Any, result: object) -> None:
        """Sketch a module's outputs, and any inputs that it was given by keyword.

        This is also called if the module has raised, as a checkpoint's recomputation makes it do.
        """
        thread = self._thread
        if not thread.stack or thread.stack[-1].module is not module:
            return  # the call began before the recording
        running, forward = thread.stack[-1], thread.forward
        if forward:
            # torch gives a global hook the keywords only after the call.
            inputs = running.inputs
            if kwargs and not _inputs(args):
                inputs = self._add("input", module, _inputs(tuple(kwargs.values())))
            self._add("output", module, _tensors_in(result))
            if len(thread.stack) == 1:
                self._add_batch(forward, module, kwargs or {})
            known = forward.modules.get(id(module))
            if known:
                known.end = next(self._order)
                known.draws_random |= running.random_state != _random_state()
                known.mixes_rows = (
                    isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
                )
                nodes = range(running.first_node, _next_sequence_nr())
                forward.uses[id(module)] = inputs, nodes
            forward.calls += 1
        thread.stack.pop()
        if not thread.stack:
            thread.forward, thread.known = None, {}

    def after_graph(self, graph: C.GraphQuery) -> None:
        """Note, for each module seen for the first time, whether other ops use its inputs too."""
        # A module that belongs to no model, such as a slice of a Sequential, may have been dropped.
        uses = {key: use for key, use in self._uses.items() if key in self.modules}
        self._uses = {}
        users = iter(graph.users_of([each for inputs, _ in uses.values() for each in inputs]))
        for key, (inputs, own_nodes) in uses.items():
            nodes = itertools.chain.from_iterable(list(itertools.islice(users, len(inputs))))
            self.modules[key].shares_input = any(
                node.sequence_nr not in own_nodes and node.name not in _HARMLESS_USERS
                for node in nodes
            )

    def _add(self, side: str, module: nn.Module, tensors: list[Tensor]) -> list[tuple[int, int]]:
        """Sketch the inputs or the outputs of a call, as `side` says, and hook their gradients.

        Return the `(sequence_nr, output_nr)` of each tensor that has a grad_fn.
        """
        forward = self._thread.forward
        assert forward is not None
        is_too_many = forward.calls >= _MOST_CALLS and id(module) != forward.module
        sketches, results = [], []
        with own_ops():
            if is_too_many or not C.may_run_ops():
                sketches, tensors = [_Sketch(None, 0, None)], []
            for tensor in tensors:
                activation = self._activation(forward, tensor)
                activation.sides.append((f"{side}_gradients", id(module)))
                if activation.sketch:
                    sketches.append(activation.sketch)
                node = _node_of(tensor) if tensor.requires_grad else None
                if node:
                    results.append((node._sequence_nr(), tensor.output_nr))
        if sketches and not in_backward():
            forward.sketches.append(((f"{side}s", id(module)), sketches))
        return results

    def _activation(self, forward: _ForwardPass, tensor: Tensor) -> _Activation:
        """Sketch a tensor and hook its gradient, unless that was done for these very values."""
        version = 0 if tensor.is_inference() else tensor._version
        known = self._thread.known.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version:
            return known[2]
        is_sketched = tensor.dim() > 0 and not in_backward()
        activation = _Activation(_sketch_of(tensor) if is_sketched else None)
        self._thread.known[id(tensor)] = weakref.ref(tensor), version, activation
        self.dtypes.add(tensor.dtype)
        node = _node_of(tensor) if tensor.requires_grad else None
        if node:
            node.register_prehook(
                functools.partial(
                    _hook, self._on_gradient, forward, activation.sides, tensor.output_nr
                )
            )
        return activation

    def _add_batch(
        self, forward: _ForwardPass, module: nn.Module, arguments: Mapping[Any, object]
    ) -> None:
        """Sketch the data among the arguments of an outermost call.

        A tensor with a graph is not data, and nor is one that an earlier stage of a pipeline sent.
        """
        is_staged = bool(frameworks.stage_classes())
        with own_ops():
            if not C.may_run_ops() or in_backward():
                return
            for key, argument in arguments.items():
                for number, tensor in enumerate(_tensors_in(argument)):
                    is_activation = tensor.requires_grad and (is_staged or not tensor.is_leaf)
                    own = None if is_activation else self._activation(forward, tensor).sketch
                    if own:
                        name = f"{type(module).__name__}: argument {key}"
                        if number:
                            name += f"[{number}]"
                        forward.sketches.append((("batch", name), [own]))

    def _add_gradient(
        self, forward: _ForwardPass, sides: list[tuple[str, int]], gradient: Tensor
    ) -> None:
        """Add a gradient's sketch to the cell of each module that took or returned its tensor."""
        if not self.is_on:
            return
        if not forward.is_counted:
            self._count(forward)
        with own_ops():
            if gradient.dim() == 0 or not sides or not C.may_run_ops():
                return
            own = _sketch_of(gradient)
        for side in sides:
            cell = self.cells[side]
            cell.rows += own.rows
            cell.shapes.add((own.shape,))
            if own.vector is not None:
                self._inbox.add(cell, own.vector)

    def _count(self, forward: _ForwardPass) -> None:
        """Add a forward pass's sketches to the step, once a gradient has come back through it."""
        forward.is_counted = True
        self.forwards[forward.module] += 1 if forward.sketches else 0
        self._uses |= {key: use for key, use in forward.uses.items() if key not in self.modules}
        self.modules = forward.modules | self.modules
        for key, sketches in forward.sketches:
            cell, rows = self.cells[key], max(each.rows for each in sketches)
            cell.rows += rows
            cell.shapes.add(tuple(each.shape for each in sketches))
            for each in sketches:
                # A tensor that all rows share, such as the positions, counts once for each row.
                if each.vector is not None:
                    self._inbox.add(cell, each.vector, rows / each.rows)
                    cell.elements += each.rows * math.prod(each.shape or ())
        forward.sketches.clear()


def _hook(
    on_gradient: Callable[..., None],
    forward: _ForwardPass,
    sides: list[tuple[str, int]],
    position: int,
    gradients: tuple[Tensor | None, ...],
) -> None:
    """Pass the gradient of one of a node's outputs to `on_gradient`. This is a node's prehook."""
    if not torch.compiler.is_compiling() and gradients[position] is not None:
        on_gradient(forward, sides, gradients[position])


never_compile(_hook.__code__)


def _node_of(tensor: Tensor) -> Any:
    """Return the tensor's grad_fn, or None if it has none that can be read."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # it is a view that autograd can no longer follow
        return None


def _inputs(args: tuple[Any, ...]) -> list[Tensor]:
    """Return the first tensor among the arguments, and any other that requires grad.

    The rest, such as masks, are left out because they differ between kernels.
    """
    tensors = _tensors_in(args)
    return tensors[:1] + [tensor for tensor in tensors[1:] if tensor.requires_grad]


def _tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    """Return the tensors in a few levels of containers, other than parameters."""
    if objects.is_a(value, Tensor):
        return [] if objects.is_a(value, nn.Parameter) else [value]
    if not depth:
        return []
    members = [each for _, each in objects.items(value)]
    if not members and dataclasses.is_dataclass(type(value)):
        members = [each for _, each in objects.attributes(value)]
    return [tensor for each in members for tensor in _tensors_in(each, depth - 1)]


def _random_state() -> object:
    """Return the states of the default generators as comparable bytes, or None if no op may run."""
    states = [torch.default_generator.get_state()]
    if torch.cuda.is_initialized() and C.may_run_ops():
        states.append(torch.cuda.default_generators[torch.cuda.current_device()].get_state())
    with own_ops():
        return [state.numpy().tobytes() for state in states] if C.may_run_ops() else None
