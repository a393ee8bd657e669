"""Undo what a forward pass does to a model and to the random state."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradwalk._torch.distributed import ddp_bypassed, reshard
from gradwalk._torch.modules import is_lazy, lacks_values, registered

T = TypeVar("T")


def run_undisturbed(model: nn.Module, function: Callable[[], T]) -> T:
    """Run the model's code as it was written, and leave no sign of it."""
    devices = {parameter.device for parameter in model.parameters()}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for manager in (random_state_kept(devices), buffers_kept(model), ddp_bypassed()):
            stack.enter_context(manager)
        stack.callback(reshard, model)
        if "torch._dynamo" not in sys.modules:
            return function()
        # The stance cannot be set inside a compiled region, where the caller may be.
        result: T = torch.compiler.disable(_eagerly)(function)
        return result


def _eagerly(function: Callable[[], T]) -> T:
    with torch.compiler.set_stance("force_eager"):
        return function()


@contextlib.contextmanager
def random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in devices:
            if hasattr(getattr(torch, device.type, None), "get_rng_state"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to buffers, and to the attributes that go with them."""
    states = [_ModuleState(module) for module in model.modules()]
    contents = [
        _Content(buffer)
        for buffer in model.buffers()
        if not is_lazy(buffer) and not lacks_values(buffer)
    ]
    try:
        yield
    finally:
        for state in states:
            state.restore()
        for content in contents:
            content.restore()


class _ModuleState:
    """What a module's names are bound to."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._buffers = dict(module._buffers.items())
        self._versions = _versions(self._buffers)
        self._members = [name for name, _ in registered(module)]
        self._is_lazy = any(map(is_lazy, self._buffers.values()))

    def restore(self) -> None:
        module, attributes = self._module, vars(self._module)
        if self._is_lazy or {name for name, _ in registered(module)} - {*self._members}:
            # It has built itself, which cannot be undone.
            if self._is_lazy and not any(map(is_lazy, module.buffers())):
                getattr(module, "reset_running_stats", lambda: None)()
            return
        # A cache is a buffer with its length beside it: one must not go back without the other.
        # Elsewhere an attribute may stand for work that stays done, such as a hook put in.
        buffers = dict(module._buffers.items())
        if _versions(buffers) != self._versions:
            for name in attributes.keys() - self._attributes.keys():
                del attributes[name]
            attributes.update(self._attributes)
            for name in buffers.keys() - self._buffers.keys():
                del module._buffers[name]
            for name, buffer in self._buffers.items():
                module._buffers[name] = buffer
        for name, before in self._attributes.items():
            # A state that is carried from batch to batch would bring this graph into the next.
            if isinstance(now := attributes.get(name), Tensor) and now.requires_grad:
                attributes[name] = before


def _versions(buffers: Mapping[str, Tensor | None]) -> dict[str, tuple[int, int]]:
    def version(buffer: Tensor | None) -> int:
        if buffer is None or is_lazy(buffer) or buffer.is_inference():
            return 0
        return buffer._version

    return {name: (id(buffer), version(buffer)) for name, buffer in buffers.items()}


class _Content:
    """What a buffer holds."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._copy = buffer, buffer.detach().clone()
        self._had_grad = buffer.requires_grad

    def restore(self) -> None:
        buffer = self._buffer
        if buffer.requires_grad and not self._had_grad:  # an in-place op has put it in the graph
            (buffer if buffer._base is None else buffer._base).detach_()
        # Through .data, which leaves the version alone: an earlier graph may have saved it.
        with torch.inference_mode(buffer.is_inference()):
            if buffer.is_nested:
                buffer.data.copy_(self._copy)
            elif buffer.shape != self._copy.shape:
                buffer.data = self._copy
            elif buffer.layout == torch.strided and 0 not in buffer.stride():
                buffer.data.copy_(self._copy)
