"""Infer what the backward of a torch.autograd.Function does, from what its bytecode refers to.

csrc/core/function_role.cpp asks this of each class that is not one of torch's known ones.
"""

import dis
import inspect
import weakref
from types import FunctionType
from typing import NamedTuple

import torch

from gradwalk._walk.compiler import uncompiled

#: Calls from `backward` to helper functions are followed this many levels deep.
_DEEPEST_HELPER = 2
_UNKNOWN = object()


class _References(NamedTuple):
    """What the code of a `backward` and of its helpers refers to."""

    objects: set[int]  # the ids of what its globals, cells and their attributes stand for
    attributes: set[str]  # the attributes that it reads from values known only at run time


_known = weakref.WeakKeyDictionary[type, _References]()


@uncompiled
def is_reentrant(function: type) -> bool:
    """Return whether the Function runs a backward pass of its own, like a reentrant checkpoint."""
    objects, attributes = _references_of(function)
    if objects & {id(torch.autograd.backward), id(torch.Tensor.backward)}:
        return True
    # Only a tensor that was computed with grad mode on can have a backward() worth calling.
    enables_grad = objects & {id(torch.enable_grad), id(torch.set_grad_enabled)}
    return bool(enables_grad) and "backward" in attributes


@uncompiled
def reads_saved_tensors(function: type) -> bool:
    """Return whether the Function's backward reads `ctx.saved_tensors`."""
    return bool(_references_of(function).attributes & {"saved_tensors", "saved_variables"})


def _references_of(function: type) -> _References:
    """Return what the Function's backward refers to. The result is cached for each class."""
    if function not in _known:
        references = _References(set(), set())
        _follow(inspect.getattr_static(function, "backward", None), references, 0)
        _known[function] = references
    return _known[function]


def _follow(callee: object, references: _References, depth: int) -> None:
    """Add `callee` to `references` and, if it is a Python function, all that its code loads."""
    if type(callee) in (staticmethod, classmethod):
        callee = callee.__func__  # type: ignore[attr-defined]
    is_new = id(callee) not in references.objects
    references.objects.add(id(callee))
    if type(callee) is not FunctionType or not is_new or depth > _DEEPEST_HELPER:
        return
    if wrapped := vars(callee).get("__wrapped__"):
        return _follow(wrapped, references, depth)
    # torch's other functions that run the engine only return gradients.
    if depth and str(callee.__module__).startswith("torch.autograd"):
        return
    cells = zip(callee.__code__.co_freevars, callee.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells if "empty>" not in repr(cell)}
    value = _UNKNOWN
    for instruction in dis.get_instructions(callee):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            scope = callee.__globals__ if instruction.opname == "LOAD_GLOBAL" else enclosed
            value = scope.get(name, _UNKNOWN)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if value is not _UNKNOWN:
                value = inspect.getattr_static(value, name, _UNKNOWN)
            if value is _UNKNOWN:
                references.attributes.add(name)
        elif instruction.opname != "EXTENDED_ARG":
            value = _UNKNOWN
        _follow(value, references, depth + 1)
