"""Real values for those meta tensors that do not depend on the weights.

Models read their token ids and masks with `.item()`, `.tolist()` and `nonzero()`, which a meta
tensor cannot answer. Under this mode, each meta storage that is computed from real data alone has a
twin on the CPU, which answers for it. Where a read does depend on the weights, the value is guessed
and the place is noted.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwalk._torch.frames import calling_line

aten = torch.ops.aten

_LARGEST = 32 << 20  # bytes
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_SELECTIONS = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)


class _Twin(NamedTuple):
    meta: torch.UntypedStorage  # held, so that its address stays its own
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
            if (
                not any(isinstance(leaf, Tensor) for leaf in tree_leaves(data))
                and not result.requires_grad
            ):
                return torch.tensor(data, dtype=result.dtype, device="cpu").to("meta")
        return result


class MetaValues(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twins: dict[int, _Twin] = {}
        self._literals: Any = _Literals()
        #: The files and lines at which a guess was read.
        self.guesses: dict[tuple[str, int], None] = {}

    def __enter__(self) -> Any:
        self._literals.__enter__()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._literals.__exit__(*exception)

    def forget(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._twins.pop(_key(weight), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        metas = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_meta]
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if not metas or not (
                func in (aten._to_copy.default, aten.copy_.default)
                or any(t in func.tags for t in _READS)
            ):
                raise
            return self._read(func, args, kwargs, metas)

        sources = set(map(_key, metas))
        outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.is_meta]
        if not func._schema.is_mutable and all(_key(output) in sources for output in outputs):
            return result  # a view, which shares its base's twin
        twins = [self._twins.get(key) for key in sources]
        is_arbitrary = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
        if (
            all(twins)
            and not is_arbitrary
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
        """Choices at random, so that every expert of a mixture gets some token."""
        scores = args[0]
        if scores.numel() * 4 <= _LARGEST and scores.numel():
            made_up = torch.rand(
                scores.shape, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            self._adopt(indices, tree_leaves(func(made_up, *args[1:], **kwargs))[-1], is_guess=True)

    def _read(self, func: Any, args: Any, kwargs: Any, metas: list[Tensor]) -> Any:
        # To index by a mask, only the mask need be known.
        deciding = metas[1:] if func.overloadpacket in (aten.index, aten.masked_select) else metas
        twins = [self._twins.get(_key(tensor)) for tensor in deciding]
        is_guess = not all(twin and not twin.is_guess for twin in twins)
        if is_guess:
            self.guesses[calling_line()] = None
        # An unknown test is false, as checks for NaN are; an unknown mask selects everything.
        real = self._on_cpu(
            func, args, kwargs, unknown=int(torch.Tag.dynamic_output_shape in func.tags)
        )
        if func in (aten._to_copy.default, aten.copy_.default):
            return real
        result = tree_map_only(
            Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), real
        )
        is_known = deciding is metas or _key(metas[0]) in self._twins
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
                    storage, torch.UntypedStorage(storage.nbytes(), device="cpu"), is_guess
                )
                _viewed_as(meta, twin.real).copy_(values)
            self._twins[_key(meta)] = twin._replace(is_guess=is_guess)
        return result


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _viewed_as(meta: Tensor, storage: torch.UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=meta.dtype, device="cpu")
    return view.set_(storage, meta.storage_offset(), meta.shape, meta.stride())
