"""Remember the shapes that ops give on the meta device.

Most of torch's meta kernels are written in Python, and take a few hundred microseconds. A model
repeats its layers, so nearly every call has been made before with arguments of the same shapes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_CALLS = 100_000
_SEQUENCES = (list, tuple)
_PLAIN = (int, float, bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def new(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class _Outcome(NamedTuple):
    """With no layouts, the op wrote to its first argument and returned it."""

    layouts: tuple[_Layout | None, ...] = ()
    is_tuple: bool = False


class _Unusual(Exception):
    """An argument that its shape does not describe."""


_outcomes: dict[Hashable, _Outcome] = {}


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any], metas: list[Tensor]) -> Any:
    """What `func(*args, **kwargs)` returns. `metas` are the meta tensors among the arguments."""
    if not metas or func.namespace != "aten":
        return func(*args, **kwargs)
    try:
        key = func, _described(args), _described(list(kwargs.items())), torch.get_default_dtype()
    except _Unusual:
        return func(*args, **kwargs)
    if (known := _outcomes.get(key)) is not None:
        if not known.layouts:
            return args[0]
        made = tuple(layout and layout.new() for layout in known.layouts)
        return made if known.is_tuple else made[0]
    result = func(*args, **kwargs)
    if len(_outcomes) < _MOST_CALLS and (outcome := _outcome(func, args, result, metas)):
        _outcomes[key] = outcome
    return result


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        if type(value) not in (Tensor, torch.nn.Parameter) or not _is_dense_meta(value):
            raise _Unusual
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple(map(_described, value))
    if value is None or isinstance(value, _PLAIN):
        return type(value), value  # 1 equals 1.0, but gives a result of another dtype
    raise _Unusual


def _is_dense_meta(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested


def _outcome(func: Any, args: Sequence[Any], result: Any, metas: list[Tensor]) -> _Outcome | None:
    """How to make the result again; None unless that gives just what the op gave."""
    if func._schema.is_mutable:
        only_writes = torch.Tag.inplace_view not in func.tags and func.__name__.count("_.") == 1
        return _Outcome() if only_writes and result is args[0] else None
    taken = {tensor.untyped_storage()._cdata for tensor in metas}
    layouts: list[_Layout | None] = []
    for output in result if isinstance(result, tuple) else [result]:
        if output is None:
            layouts.append(None)
            continue
        if not isinstance(output, Tensor) or not _is_dense_meta(output) or output.storage_offset():
            return None
        layout, storage = (
            _Layout(output.shape, output.stride(), output.dtype),
            output.untyped_storage(),
        )
        if storage._cdata in taken or storage.nbytes() != layout.new().untyped_storage().nbytes():
            return None
        taken.add(storage._cdata)
        layouts.append(layout)
    return _Outcome(tuple(layouts), isinstance(result, tuple)) if layouts else None
