"""Real values for those meta tensors that do not depend on the weights, and cached shapes.

Most of torch's meta kernels are written in Python, and take a few hundred microseconds. A model
repeats its layers, so nearly every call has been made before with arguments of the same shapes.

Models read their token ids and masks with `.item()`, `.tolist()` and `nonzero()`, which a meta
tensor cannot answer. Under this mode, each meta storage that is computed from real data alone has a
twin on the CPU, which answers for it. Where a read does depend on the weights, the value is guessed
and the place is noted.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwalk._debug.torch_.frames import calling_line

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


aten = torch.ops.aten

_LARGEST = 32 << 20  # bytes
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_SELECTIONS = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)
_COPIES = (aten._to_copy.default, aten.copy_.default)
_FILLS = (aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
_GROUPED_MM = aten._grouped_mm.default if hasattr(aten, "_grouped_mm") else None
_RANDOM_INDICES = (aten.randint, aten.randperm)
_CHECK_LINES = 3  # how far below its test a check may raise


class _Twin(NamedTuple):
    meta: weakref.ref[torch.UntypedStorage]  # removes the twin before the address is used again
    real: torch.UntypedStorage
    is_guess: bool


class _Literals(TorchFunctionMode):
    """Where no op is asked: torch.tensor(data, device="meta"), and f"{index}" for a meta tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__format__ and args[0].is_meta and args[0].dim() == 0:
            return format(args[0].item(), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and result.is_meta:
            data = args[-1] if args else kwargs["data"]
            tensors = [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]
            are_lengths = all(t.dim() == 0 and not t.is_floating_point() for t in tensors)
            if are_lengths and not isinstance(data, Tensor) and not result.requires_grad:
                data = tree_map_only(Tensor, Tensor.item, data) if tensors else data
                return torch.tensor(data, dtype=result.dtype, device="cpu").to("meta")
        return result


class MetaValues(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twins: dict[int, _Twin] = {}
        self.literals: Any = _Literals()
        #: The files and lines at which a guess was read.
        self.guesses: dict[tuple[str, int], None] = {}
        self._last_test: tuple[str, int] | None = None
        self._true_tests: set[tuple[str, int]] = set()

    def __enter__(self) -> Any:
        self.literals.__enter__()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.literals.__exit__(*exception)

    def forget(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._twins.pop(_key(weight), None)

    def revise(self, error: BaseException) -> bool:
        """If a guessed test made a check raise `error`, guess the opposite there from now on."""
        if self._last_test is None or self._last_test in self._true_tests:
            return False
        file, line = self._last_test
        for frame, raised_at in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == file and 0 <= raised_at - line <= _CHECK_LINES:
                self._true_tests.add(self._last_test)
                return True
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:  # it shares its base's twin
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An op that is no view."""
        if func in _FILLS and args[0].is_meta:  # a GPU takes the value from the CPU; meta does not
            args = (*args[:2], args[2].to("meta"))
        if func is _GROUPED_MM and args[0].is_meta and args[0].dtype != torch.bfloat16:
            halves = (args[0].bfloat16(), args[1].bfloat16(), *args[2:])  # meta takes no other
            return self.run(func, halves, kwargs).to(args[0].dtype)
        metas = metas_in((*args, *kwargs.values()))
        try:
            result = call(func, args, kwargs, metas)
        except RuntimeError as error:
            reads = func in _COPIES or any(tag in func.tags for tag in _READS)
            if not metas or not (reads or isinstance(error, NotImplementedError)):
                raise
            return self._read(func, args, kwargs, metas, reads)

        sources = set(map(_key, metas))
        outputs = metas_in([result])
        if not func._schema.is_mutable and all(_key(output) in sources for output in outputs):
            return result  # a view in all but name
        twins = [self._twins.get(key) for key in sources]
        if (
            all(twins)
            and not _is_arbitrary(func)
            and all(t.untyped_storage().nbytes() <= _LARGEST for t in outputs)
        ):
            try:
                real = self._on_cpu(func, args, kwargs)
                return self._adopt(result, real, any(twin and twin.is_guess for twin in twins))
            except (RuntimeError, IndexError, NotImplementedError):
                pass  # no CPU kernel, or a guess that does not fit: the result is unknown
        self.forget(outputs)
        if func.overloadpacket in _SELECTIONS and outputs and outputs[-1].dtype == torch.int64:
            self._guess_indices(func, args, kwargs, outputs[-1])
        return result

    def _guess_indices(self, func: Any, args: Any, kwargs: Any, indices: Tensor) -> None:
        """Each row prefers the next column, so that every expert of a mixture gets some token."""
        scores = args[0]
        if scores.numel() * 4 <= _LARGEST and scores.numel():
            width = scores.shape[-1] if scores.dim() else 1
            rows = torch.arange(scores.numel() // width, device="cpu")[:, None]
            made_up = ((rows - 1 - torch.arange(width, device="cpu")) % width).float()
            made_up = made_up.view(scores.shape)
            self._adopt(indices, tree_leaves(func(made_up, *args[1:], **kwargs))[-1], is_guess=True)

    def _read(self, func: Any, args: Any, kwargs: Any, metas: list[Tensor], reads: bool) -> Any:
        """Run an op on the CPU, since it `reads` values or else has no meta kernel."""
        # To index by a mask, only the mask need be known.
        deciding = metas[1:] if func.overloadpacket in (aten.index, aten.masked_select) else metas
        twins = [self._twins.get(_key(tensor)) for tensor in deciding]
        is_guess = not all(twin and not twin.is_guess for twin in twins)
        # An unknown test is false, as checks for NaN are; an unknown mask selects everything.
        unknown = torch.Tag.dynamic_output_shape in func.tags
        if is_guess and reads:
            self.guesses[place := calling_line()] = None
            if func is aten._local_scalar_dense.default and metas[0].dtype == torch.bool:
                self._last_test = place
                return place in self._true_tests
        real = self._on_cpu(func, args, kwargs, int(unknown))
        if func in _COPIES:
            return real
        result = tree_map_only(
            Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), real
        )
        is_known = (deciding is metas and reads) or all(_key(t) in self._twins for t in metas)
        return self._adopt(result, real, is_guess) if is_known else result

    def _on_cpu(self, func: Any, args: Any, kwargs: Any, unknown: int = 0) -> Any:
        def real(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            if twin := self._twins.get(_key(tensor)):
                return _viewed_as(tensor, twin.real)
            return torch.full((), unknown, dtype=tensor.dtype, device="cpu").expand(tensor.shape)

        args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
        return func(
            *args, **(kwargs | {"device": torch.device("cpu")} if kwargs.get("device") else kwargs)
        )

    def _adopt(self, result: Any, real: Any, is_guess: bool) -> Any:
        for meta, values in zip(tree_leaves(result), tree_leaves(real), strict=True):
            if not isinstance(meta, Tensor) or not meta.is_meta:
                continue
            storage, twin = meta.untyped_storage(), self._twins.get(_key(meta))
            if twin is None:
                twin = _Twin(
                    self._watched(storage),
                    torch.UntypedStorage(storage.nbytes(), device="cpu"),
                    is_guess,
                )
                _viewed_as(meta, twin.real).copy_(values)
            self._twins[_key(meta)] = twin._replace(is_guess=is_guess)
        return result

    def _watched(self, storage: torch.UntypedStorage) -> weakref.ref[torch.UntypedStorage]:
        """A strong reference would make the storage count as memory that the graph holds."""
        twins, key = self._twins, storage._cdata
        return weakref.ref(storage, lambda _: twins.pop(key, None))


def _is_arbitrary(func: Any) -> bool:
    """Random floats are how weights begin, but random integers are ids and labels."""
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return (is_random and func.overloadpacket not in _RANDOM_INDICES) or "empty" in func.__name__


def metas_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_meta:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += metas_in(value)
    return found


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _viewed_as(meta: Tensor, storage: torch.UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=meta.dtype, device="cpu")
    return view.set_(storage, meta.storage_offset(), meta.shape, meta.stride())
