"""Undo what a forward pass does to a model and to the random state."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwalk._debug.evidence.frameworks import is_fsdp1_wrapper, reshard
from gradwalk._debug.torch_.objects import is_lazy
from gradwalk._debug.torch_.patches import autocast_on_meta, ddp_bypassed
from gradwalk._walk.compiler import without_backend
from gradwalk._walk.engine import lacks_values, random_state_kept


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Let the block run the model without leaving a sign of it.

    The random state and the buffers are restored, DDP is bypassed, and FSDP shards again.
    """
    devices = {parameter.device for parameter in model.parameters()}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for manager in (random_state_kept(devices), buffers_kept(model), ddp_bypassed()):
            stack.enter_context(manager)
        if torch.device("meta") in devices:
            stack.enter_context(without_backend())  # Inductor cannot compile for it
            stack.enter_context(autocast_on_meta)
        stack.callback(reshard, model)
        yield


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to buffers, and to the attributes that go with them.

    A cache is a buffer with its length in another attribute, and one must not be restored without
    the other. So the attributes of all modules are restored or, if the model has changed its own
    structure, those of none.
    """
    modules = [module for module in model.modules() if not is_fsdp1_wrapper(module)]
    attributes = list(map(_AttributeSnapshot, modules))
    structure = list(map(_structure_of, modules))
    lazy = [module for module in modules if any(map(is_lazy, module._buffers.values()))]
    contents = [
        _BufferSnapshot(buffer)
        for buffer in model.buffers()
        if not is_lazy(buffer) and not lacks_values(buffer)
    ]
    try:
        yield
    finally:
        if structure == list(map(_structure_of, modules)):
            for each in attributes:
                each.restore()
        for content in contents:
            content.restore()
        for module in lazy:
            if not any(map(is_lazy, module._buffers.values())):
                getattr(module, "reset_running_stats", lambda: None)()


def _structure_of(module: nn.Module) -> object:
    """Return a summary of the module's parameters, children, hooks and class.

    A forward pass changes these only for good, as when it builds a layer or adds a hook.
    """
    parameters = {
        name: (is_lazy(parameter), parameter.dtype, parameter.device)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }
    hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
    return parameters, list(module._modules.keys()), hooks, type(module)


class _AttributeSnapshot:
    """Remembers which objects a module's attributes and buffers refer to."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._buffers = dict(module._buffers.items())
        self._transient = set(module._non_persistent_buffers_set)
        self._containers = [
            (value, value.copy())
            for name, value in self._attributes.items()
            if type(value) in (list, dict) and name not in ("_parameters", "_modules", "_buffers")
        ]

    def restore(self) -> None:
        """Make the module's attributes and buffers refer to the same objects as before."""
        module = self._module
        _refill(vars(module), self._attributes)
        _refill(module._buffers, self._buffers)
        module._non_persistent_buffers_set.intersection_update(self._transient)
        module._non_persistent_buffers_set.update(self._transient)
        # Others may share a container, so it is left alone unless it would keep the graph.
        for container, before in self._containers:
            if not _with_grad(container) <= _with_grad(before):
                if isinstance(container, list):
                    container[:] = before
                else:
                    _refill(container, before)


def _refill(table: Any, before: dict[Any, Any]) -> None:
    """Give a mapping its earlier contents, in place."""
    for name in set(table.keys()) - before.keys():
        del table[name]
    for name, value in before.items():
        table[name] = value


def _with_grad(container: list[Any] | dict[Any, Any]) -> set[int]:
    """Return the ids of the container's tensors that require grad."""
    members = container.values() if isinstance(container, dict) else container
    return {id(member) for member in members if isinstance(member, Tensor) and member.requires_grad}


class _BufferSnapshot:
    """Remembers the values in a buffer."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._copy = buffer, buffer.detach().clone()
        self._had_grad = buffer.requires_grad

    def restore(self) -> None:
        """Put the values back, and take the buffer out of any graph that it has joined since."""
        buffer = self._buffer
        if buffer.requires_grad and not self._had_grad:  # an in-place op has put it in the graph
            base = buffer if buffer._base is None else buffer._base
            base.detach_()
        # Writing to .data leaves the version alone. An earlier graph may have saved the buffer.
        with torch.inference_mode(buffer.is_inference()):
            if buffer.is_nested:
                buffer.data.copy_(self._copy)
            elif buffer.shape != self._copy.shape:
                buffer.data = self._copy
            elif buffer.layout == torch.strided and 0 not in buffer.stride():
                buffer.data.copy_(self._copy)
