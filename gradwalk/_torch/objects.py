"""What the program's objects hold. None of their code is run, so nothing here can raise."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import types
from typing import Any

from gradwalk._extension.load import C

_WIDTH = 1000
_WITHOUT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def is_a(value: object, kind: Any) -> bool:
    """By its type, since isinstance would wake a lazy proxy."""
    return issubclass(type(value), kind)


def items(value: Any) -> list[tuple[str | int, object]]:
    """Of a list, tuple, dict or deque. A key that is no string or number goes by its position."""
    if is_a(value, dict):
        pairs = enumerate(list(itertools.islice(dict.items(value), _WIDTH)))
        return [(k if type(k) is str or type(k) is int else n, v) for n, (k, v) in pairs]
    # A deque with a maxlen is a window of recent values, and no place to keep a model or a leak.
    is_open_deque = type(value) is collections.deque and value.maxlen is None
    for kind in (collections.deque,) if is_open_deque else (list, tuple):
        if is_a(value, kind):
            return list(enumerate(itertools.islice(kind.__iter__(value), _WIDTH)))
    return []


def attributes(value: object) -> list[tuple[str, object]]:
    own = {} if is_a(value, _WITHOUT_STATE) else C.attributes_of(value)
    return [(name, member) for name, member in items(own) if isinstance(name, str)]


def bound_into(value: Any) -> list[tuple[str, object]]:
    """The attributes of a method's object, the arguments of a partial, or a closure's variables."""
    if type(value) is types.MethodType:
        return [(f"__self__.{name}", member) for name, member in attributes(value.__self__)]
    if type(value) is functools.partial:
        return [("args", value.args), ("keywords", value.keywords)]
    if type(value) is not types.FunctionType:
        return []
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    return [(name, cell.cell_contents) for name, cell in cells if gc.get_referents(cell)]
