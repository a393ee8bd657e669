"""Count the bytes of the meta storages that are alive, as a GPU's allocator would."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradwalk._torch import meta_shapes
from gradwalk._torch.frames import calling_line
from gradwalk._torch.meta_values import MetaValues, metas_in

_BLOCK = 512  # CUDA's allocator rounds every request up to a multiple of this


class LiveBytes(TorchDispatchMode):
    """Enter it for the forward pass, call `turn`, and enter it again for the backward pass.

    It runs each op through `values` itself, which is faster than a stack of two modes.
    """

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[Tensor], values: MetaValues | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = values
        #: The storages seen so far. A callback removes each before its address is used again.
        self._known: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._lines: dict[int, tuple[str, int]] = {}  # by the sequence number of a node
        self._live = 0
        #: The live bytes after each op that allocated.
        self.sizes = [0]
        #: How many of those belong to the forward pass, once it is over.
        self.forward = 0
        self.peak = 0
        self.peak_line: tuple[str, int] | None = None
        #: Bytes that were there before the pass, besides the weights, and that it read.
        self.inputs = 0
        self.extends_a_graph = False
        #: The first line that ran inside a `torch.autocast` block of the program's own.
        self.autocast_line: tuple[str, int] | None = None
        self._autocasts = 0
        for weight in metas_in(weights):
            self._first_sight(weight, is_counted=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self._autocasts = _open_autocasts()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def turn(self) -> None:
        self.forward = len(self.sizes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Else a function mode would see each attribute that is read here, which is slow.
        with torch._C.DisableTorchFunction():
            return self._counted(func, args, kwargs or {})

    def _counted(self, func: Any, args: Any, kwargs: Any) -> Any:
        line = None
        # In backward, grad mode is on only while a checkpoint runs its function again.
        if not self.forward or torch.is_grad_enabled():
            line = calling_line()
            self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        is_plain = isinstance(
            func, torch._ops.OpOverload
        )  # and not, as torch.cond is, of higher order
        if not is_plain:
            result = func(*args, **kwargs)
        elif func.is_view:
            return func(*args, **kwargs)
        elif self._values:
            result = self._values.run(func, args, kwargs)
        else:
            result = meta_shapes.call(func, args, kwargs, metas_in((*args, *kwargs.values())))
        for tensor in metas_in(args):
            if size := self._first_sight(tensor, is_counted=False):
                self.inputs += size
                base = tensor if tensor._base is None else tensor._base
                self.extends_a_graph |= base.grad_fn is not None
        if size := sum(self._first_sight(each, is_counted=True) for each in metas_in([result])):
            self._allocated(size, line)
        return result

    def _first_sight(self, tensor: Tensor, is_counted: bool) -> int:
        """The bytes of its storage, or 0 if that has been seen."""
        if tensor.layout != torch.strided:
            return 0
        storage = tensor.untyped_storage()
        if (key := storage._cdata) in self._known:
            return 0
        size = -(-storage.nbytes() // _BLOCK) * _BLOCK

        def freed(_: object) -> None:
            del self._known[key]
            self._live -= size if is_counted else 0

        self._known[key] = weakref.ref(storage, freed)
        return size

    def _allocated(self, size: int, line: tuple[str, int] | None) -> None:
        self._live += size
        self.sizes.append(self._live)
        if self._live > self.peak:
            self.peak, self.peak_line = self._live, line or self._line_of_running_node()
        if not self.forward and not self.autocast_line and _open_autocasts() > self._autocasts:
            self.autocast_line = line

    def _line_of_running_node(self) -> tuple[str, int] | None:
        node = torch._C._current_autograd_node()
        return self._lines.get(node._sequence_nr()) if node else None


def _open_autocasts() -> int:
    """Whether enabled or not: without a GPU, torch.autocast("cuda") disables itself."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
