"""Hooks on the parts of torch that are written in Python. Each is undone when its block ends."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import _named_member_accessor

from gradwalk._native import C
from gradwalk._torch.compiler import never_compile
from gradwalk._torch.modules import child, named_parameters

_retired: dict[object, object] = {}


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(original, ...)` in the place of an attribute."""
    original, active = getattr(owner, name), True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    never_compile(wrapper.__code__, around.__code__)
    setattr(owner, name, functools.update_wrapper(wrapper, original))
    try:
        yield
    finally:
        active = False
        _retired[wrapper] = original
        # Another wrapper may have been put around it since; the last to end takes them all off.
        while (outermost := getattr(owner, name)) in _retired:
            setattr(owner, name, _retired.pop(outermost))


def _enter_block(original: Any, block: Any) -> Any:
    was_on = block.prev if isinstance(block, torch.set_grad_enabled) else torch.is_grad_enabled()
    result = original(block)
    if not getattr(block, "mode", False) or isinstance(block, torch.inference_mode):
        C.note_block(+1)
        if was_on and not torch.is_grad_enabled():
            C.note_grad_off(False)
    return result


def _exit_block(original: Any, block: Any, *exception: object) -> Any:
    if not getattr(block, "mode", False) or isinstance(block, torch.inference_mode):
        C.note_block(-1)
    return original(block, *exception)


def _set_grad_enabled(original: Any, switch: Any, mode: bool) -> None:
    original(switch, mode)
    if switch.prev and not mode:
        C.note_grad_off(True)


def _note_swap(module: nn.Module, old: object, new: object) -> None:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
        C.note_swap(old, new, module)


def _swap_member(
    original: Any, module: nn.Module, name: str, new: Tensor, *rest: Any, **more: Any
) -> Any:
    old = original(module, name, new, *rest, **more)
    if name in module._parameters:
        _note_swap(module, old, new)
    return old


def _register_parameter(module: nn.Module, name: str, new: Tensor | None) -> None:
    _note_swap(module, module._parameters.get(name), new)


def _register_module(module: nn.Module, name: str, new: nn.Module | None) -> None:
    old = child(module, name)
    if old is None or new is None or old is new:
        return
    fresh = dict(zip(*named_parameters(new), strict=True))
    kept = set(map(id, fresh.values()))
    for inner, parameter in zip(*named_parameters(old), strict=True):
        if id(parameter) not in kept:
            _note_swap(module, parameter, fresh.get(inner))


def _swap_tensors(original: Any, t1: Tensor, t2: Tensor) -> None:
    C.swap_unpinned(t1, t2, original)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Report switches of grad mode and swaps of parameters to the traces of the thread."""
    registry = nn.modules.module
    never_compile(_register_parameter.__code__, _register_module.__code__, _note_swap.__code__)
    with contextlib.ExitStack() as stack:
        for block in (torch.no_grad, torch.set_grad_enabled, torch.inference_mode):
            stack.enter_context(wrapped(block, "__enter__", _enter_block))
            stack.enter_context(wrapped(block, "__exit__", _exit_block))
        stack.enter_context(wrapped(torch.set_grad_enabled, "__init__", _set_grad_enabled))
        stack.enter_context(wrapped(_named_member_accessor, "swap_tensor", _swap_member))
        stack.enter_context(wrapped(torch.utils, "swap_tensors", _swap_tensors))
        stack.enter_context(
            registry.register_module_parameter_registration_hook(_register_parameter)
        )
        stack.enter_context(registry.register_module_module_registration_hook(_register_module))
        yield


def before_backward(
    notify: Callable[[tuple[Any, ...], tuple[Any, ...], bool], None],
) -> contextlib.AbstractContextManager[None]:
    """Call `notify(outputs, inputs, fills_grad)` before each pass that is not part of another."""

    def run(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:
            notify(outputs, args[3] if len(args) > 3 else (), bool(kwargs.get("accumulate_grad")))
        return original(outputs, *args, **kwargs)

    return wrapped(torch.autograd, "_engine_run_backward", run)
