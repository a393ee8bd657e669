"""Compute real values for meta tensors that do not depend on the weights, and cache shapes.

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

_MAX_CACHED_CALLS = 100_000
_SEQUENCES = (list, tuple)
_PLAIN = (int, float, bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Layout(NamedTuple):
    """The shape, strides and dtype from which a meta tensor can be made again."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def new(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class _CachedResult(NamedTuple):
    """The layouts of an op's outputs, from which its result can be made without running it.

    With no layouts, the op wrote to its first argument and returned it.
    """

    layouts: tuple[_Layout | None, ...] = ()
    is_tuple: bool = False


class _Uncacheable(Exception):
    """An argument cannot be described by its shape, so the call must not be cached."""


_cached_results: dict[Hashable, _CachedResult] = {}


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any], metas: list[Tensor]) -> Any:
    """Return `func(*args, **kwargs)`, from the cache if a call of the same shapes was made.

    `metas` are the meta tensors among the arguments.
    """
    if not metas or func.namespace != "aten":
        return func(*args, **kwargs)
    try:
        key = func, _described(args), _described(list(kwargs.items())), torch.get_default_dtype()
    except _Uncacheable:
        return func(*args, **kwargs)
    known = _cached_results.get(key)
    if known is not None:
        if not known.layouts:
            return args[0]
        made = tuple(None if layout is None else layout.new() for layout in known.layouts)
        return made if known.is_tuple else made[0]
    result = func(*args, **kwargs)
    if len(_cached_results) < _MAX_CACHED_CALLS:
        cacheable = _cacheable_result(func, args, result, metas)
        if cacheable is not None:
            _cached_results[key] = cacheable
    return result


def _described(value: Any) -> tuple[Any, ...]:
    """Return a hashable description of an argument for the cache, or raise _Uncacheable."""
    if isinstance(value, Tensor):
        if type(value) not in (Tensor, torch.nn.Parameter) or not _is_dense_meta(value):
            raise _Uncacheable
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple(map(_described, value))
    if value is None or isinstance(value, _PLAIN):
        return type(value), value  # 1 equals 1.0, but gives a result of another dtype
    raise _Uncacheable


def _is_dense_meta(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested


def _cacheable_result(
    func: Any, args: Sequence[Any], result: Any, metas: list[Tensor]
) -> _CachedResult | None:
    """Return how to make the op's result again, or None if that would not give just the same."""
    if func._schema.is_mutable:
        only_writes = torch.Tag.inplace_view not in func.tags and func.__name__.count("_.") == 1
        return _CachedResult() if only_writes and result is args[0] else None
    taken = {tensor.untyped_storage()._cdata for tensor in metas}
    layouts: list[_Layout | None] = []
    outputs = result if isinstance(result, tuple) else [result]
    for output in outputs:
        if output is None:
            layouts.append(None)
            continue
        if not isinstance(output, Tensor) or not _is_dense_meta(output) or output.storage_offset():
            return None
        layout = _Layout(output.shape, output.stride(), output.dtype)
        storage = output.untyped_storage()
        if storage._cdata in taken or storage.nbytes() != layout.new().untyped_storage().nbytes():
            return None
        taken.add(storage._cdata)
        layouts.append(layout)
    return _CachedResult(tuple(layouts), isinstance(result, tuple)) if layouts else None


aten = torch.ops.aten

_MAX_TWIN_BYTES = 32 << 20
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_SELECTIONS = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)
_COPIES = (aten._to_copy.default, aten.copy_.default)
_FILLS = (aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
_GROUPED_MM = aten._grouped_mm.default if hasattr(aten, "_grouped_mm") else None
_RANDOM_INDICES = (aten.randint, aten.randperm)
_CHECK_LINES = 3  # how far below its test a check may raise


class _Twin(NamedTuple):
    """The CPU storage that holds the values of a meta storage."""

    meta: weakref.ref[torch.UntypedStorage]  # removes the twin before the address is used again
    real: torch.UntypedStorage
    is_guess: bool


class _Literals(TorchFunctionMode):
    """A function mode for the two uses of values that reach no dispatch mode.

    They are torch.tensor(data, device="meta"), and f"{index}" for a meta tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__format__ and args[0].is_meta and args[0].dim() == 0:
            return format(args[0].item(), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and result.is_meta:
            data = args[-1] if args else kwargs["data"]
            tensors = [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]
            are_lengths = all(t.dim() == 0 and not t.is_floating_point() for t in tensors)
            if are_lengths and not isinstance(data, Tensor) and not result.requires_grad:
                if tensors:
                    data = tree_map_only(Tensor, Tensor.item, data)
                return torch.tensor(data, dtype=result.dtype, device="cpu").to("meta")
        return result


class MetaValues(TorchDispatchMode):
    """A dispatch mode that keeps CPU twins of meta tensors, so that their values can be read."""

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
        """Drop the twins of these tensors, so that their values count as unknown."""
        for weight in weights:
            self._twins.pop(_key(weight), None)

    def revise(self, error: BaseException) -> bool:
        """If a guessed test made a check raise `error`, guess the opposite there from now on.

        Return whether a guess was changed, so that the pass is worth running again.
        """
        if self._last_test is None or self._last_test in self._true_tests:
            return False
        file, line = self._last_test
        for frame, raised_at in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == file and 0 <= raised_at - line <= _CHECK_LINES:
                self._true_tests.add(self._last_test)
                return True
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:  # A view shares its base's twin.
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an op that is not a view, and give its outputs twins if all its inputs have them."""
        if func in _FILLS and args[0].is_meta:  # a GPU takes the value from the CPU; meta does not
            args = (*args[:2], args[2].to("meta"))
        if func is _GROUPED_MM and args[0].is_meta and args[0].dtype != torch.bfloat16:
            # The meta kernel takes only bfloat16.
            in_bfloat16 = (args[0].bfloat16(), args[1].bfloat16(), *args[2:])
            return self.run(func, in_bfloat16, kwargs).to(args[0].dtype)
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
            return result  # The outputs share the inputs' storages, as a view's would.
        twins = [self._twins.get(key) for key in sources]
        if (
            all(twins)
            and not _is_arbitrary(func)
            and all(t.untyped_storage().nbytes() <= _MAX_TWIN_BYTES for t in outputs)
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
        """Make up the indices that an op such as topk selects from unknown scores.

        Each row prefers the next column, so that every expert of a mixture gets some token.
        """
        scores = args[0]
        if scores.numel() * 4 <= _MAX_TWIN_BYTES and scores.numel():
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
        fill_value = int(torch.Tag.dynamic_output_shape in func.tags)
        if is_guess and reads:
            place = calling_line()
            self.guesses[place] = None
            if func is aten._local_scalar_dense.default and metas[0].dtype == torch.bool:
                self._last_test = place
                return place in self._true_tests
        real = self._on_cpu(func, args, kwargs, fill_value)
        if func in _COPIES:
            return real
        result = tree_map_only(
            Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), real
        )
        is_known = (deciding is metas and reads) or all(_key(t) in self._twins for t in metas)
        return self._adopt(result, real, is_guess) if is_known else result

    def _on_cpu(self, func: Any, args: Any, kwargs: Any, unknown: int = 0) -> Any:
        """Run the op on the twins. A meta tensor that has none is filled with `unknown`."""

        def real(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            if twin := self._twins.get(_key(tensor)):
                return _viewed_as(tensor, twin.real)
            return torch.full((), unknown, dtype=tensor.dtype, device="cpu").expand(tensor.shape)

        args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
        if kwargs.get("device"):
            kwargs = kwargs | {"device": torch.device("cpu")}
        return func(*args, **kwargs)

    def _adopt(self, result: Any, real: Any, is_guess: bool) -> Any:
        """Give each meta tensor in `result` a twin with the values in `real`; return `result`."""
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
        """Return a weak reference to the storage, which drops its twin when it is freed.

        A strong reference would make the storage count as memory that the graph holds.
        """
        twins, key = self._twins, storage._cdata
        return weakref.ref(storage, lambda _: twins.pop(key, None))


def _is_arbitrary(func: Any) -> bool:
    """Return whether the op gives uninitialised or random values, which get no twin.

    Random floats are how weights begin. Random integers are ids and labels, so they do get one.
    """
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return (is_random and func.overloadpacket not in _RANDOM_INDICES) or "empty" in func.__name__


def metas_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the meta tensors among the values, including those in lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_meta:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += metas_in(value)
    return found


def _key(tensor: Tensor) -> int:
    """Return the address that identifies the tensor's storage, or 0 if it is not strided."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _viewed_as(meta: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """Return a CPU tensor on `storage` with the meta tensor's dtype, shape, strides and offset."""
    view = torch.empty(0, dtype=meta.dtype, device="cpu")
    return view.set_(storage, meta.storage_offset(), meta.shape, meta.stride())
