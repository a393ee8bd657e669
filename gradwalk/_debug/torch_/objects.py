"""Read what the program's modules and other objects hold, without running any of their code."""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any, TypeGuard, cast

from torch import Tensor, nn

from gradwalk._walk.load import C

_MAX_MEMBERS = 1000
_WITHOUT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def is_a(value: object, kind: Any) -> bool:
    """Return whether the value's type is a subclass of `kind`.

    isinstance would read `__class__`, which makes a lazy proxy load its target.
    """
    return issubclass(type(value), kind)


def items(value: Any) -> list[tuple[str | int, object]]:
    """Return the first (key, item) pairs of a list, tuple, dict or deque, or else nothing.

    A key that is neither a string nor an int is replaced by its position.
    """
    kind = type(value)
    if issubclass(kind, dict):
        pairs = enumerate(list(itertools.islice(dict.items(value), _MAX_MEMBERS)))
        return [(k if type(k) is str or type(k) is int else n, v) for n, (k, v) in pairs]
    # A deque with a maxlen is a window of recent values, and no place to keep a model or a leak.
    is_open_deque = kind is collections.deque and value.maxlen is None
    bases = (collections.deque,) if is_open_deque else (list, tuple)
    for base in bases:
        if issubclass(kind, base):
            return list(enumerate(itertools.islice(base.__iter__(value), _MAX_MEMBERS)))
    return []


def own_dict(value: object) -> dict[str, Any]:
    """Return an instance's attributes. A class, a module or a function counts as having none."""
    return {} if issubclass(type(value), _WITHOUT_STATE) else C.attributes_of(value)


def attributes(value: object) -> list[tuple[str, object]]:
    """Return the names and values of an instance's first attributes."""
    pairs = list(itertools.islice(dict.items(own_dict(value)), _MAX_MEMBERS))
    return [pair for pair in pairs if type(pair[0]) is str]


def bound_into(value: Any) -> list[tuple[str, object]]:
    """Return the values that a callable carries with it, each with a name.

    Those are the attributes of a method's object, the arguments of a partial, or the variables of a
    closure.
    """
    if type(value) is types.MethodType:
        return [(f"__self__.{name}", member) for name, member in attributes(value.__self__)]
    if type(value) is functools.partial:
        return [("args", value.args), ("keywords", value.keywords)]
    if type(value) is not types.FunctionType:
        return []
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    return [(name, cell.cell_contents) for name, cell in cells if gc.get_referents(cell)]


_LAZY = nn.UninitializedParameter, nn.UninitializedBuffer
_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


def is_lazy(value: object) -> bool:
    """Return whether this is a parameter or a buffer that has not been initialized yet."""
    return issubclass(type(value), _LAZY)  # many times faster than isinstance, for a Parameter


def is_module(value: object) -> TypeGuard[nn.Module]:
    """Return whether this is an nn.Module whose __init__ has run."""
    return is_a(value, nn.Module) and "_modules" in C.attributes_of(value)


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that are inside none of the others."""
    inner: set[int] = set()
    for module in modules:
        if id(module) not in inner:
            inner.update(id(member) for member in module.modules() if member is not module)
    return [module for module in modules if id(module) not in inner]


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Return the module's direct child of this name, or None."""
    # A scripted module's tables are no dicts, and have no get().
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def registered(module: nn.Module) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """Yield the module's own parameters and children, with their names."""
    for name, member in (*module._parameters.items(), *module._modules.items()):
        if member is not None:
            yield name, member


def unregistered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the names and tensors that a module keeps other than as its registered parameters.

    They may be buffers or plain attributes, or lie in lists, dicts and layers kept as attributes.
    """
    queue = [pair for pair in attributes(module) if pair[0] not in _BOOKKEEPING]
    seen = {id(module)}
    for name, value in queue:
        if is_a(value, Tensor):
            yield name.removeprefix("_buffers."), cast(Tensor, value)
        elif id(value) not in seen and len(queue) < 100_000:
            seen.add(id(value))
            members = registered(value) if is_module(value) else items(value)
            queue += [(f"{name}.{key}", member) for key, member in members]


def converted_parameter(tensor: Tensor) -> Tensor:
    """Return the parameter behind `nn.Parameter(data).to(...)`, or else the tensor itself."""
    node = tensor.grad_fn if tensor.requires_grad and not tensor._is_view() else None
    if node is None or not node.name().startswith("ToCopyBackward"):
        return tensor
    source = getattr(node.next_functions[0][0], "variable", None)
    return source if isinstance(source, nn.Parameter) else tensor


def own_name(model: nn.Module, name: str) -> str:
    """Return a parameter's name without the parts added by wrappers such as DDP or compile."""
    if "_mod" not in name and "module" not in name:
        return name
    parts = []
    owner: nn.Module | None = model
    for part in name.split("."):
        is_parallel = not _PARALLEL.isdisjoint(kind.__name__ for kind in type(owner).__mro__)
        if part not in _WRAPPER_PARTS and not (is_parallel and part == "module"):
            parts.append(part)
        owner = child(owner, part) if owner is not None else None
    return ".".join(parts)


_PARALLEL = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_WRAPPER_PARTS = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
)
