"""Measure the peak memory of a forward and a backward pass, on meta tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode

from gradwalk._debug.evidence.state import undisturbed
from gradwalk._debug.report.memory import Curve, Memory
from gradwalk._debug.report.names import first_line
from gradwalk._debug.torch_.frames import calling_line
from gradwalk._debug.torch_.objects import is_lazy
from gradwalk._models import cuda_kernels, meta_values
from gradwalk._models.cuda_kernels import Autocast
from gradwalk._models.meta_values import MetaValues, metas_in
from gradwalk._walk.arguments import Endpoint, flatten_outputs
from gradwalk._walk.load import C

_BLOCK = 512  # CUDA's allocator rounds every request up to a multiple of this


class LiveBytes(TorchDispatchMode):
    """A dispatch mode that counts the bytes of the meta storages that are alive after each op.

    Enter it for the forward pass, call `turn`, and enter it again for the backward pass.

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
            self._track_storage(weight, is_counted=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self._autocasts = _open_autocasts()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def turn(self) -> None:
        """Mark the end of the forward pass."""
        self.forward = len(self.sizes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Otherwise a function mode would see each attribute that is read here, which is slow.
        with torch._C.DisableTorchFunction():
            return self._counted(func, args, kwargs or {})

    def _counted(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run the op, count the storages that it has made, and return its result."""
        line = None
        # In backward, grad mode is on only while a checkpoint runs its function again.
        if not self.forward or torch.is_grad_enabled():
            line = calling_line()
            self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        if not isinstance(func, torch._ops.OpOverload):  # a higher-order op, such as torch.cond
            result = func(*args, **kwargs)
        elif func.is_view:
            return func(*args, **kwargs)
        elif self._values:
            result = self._values.run(func, args, kwargs)
        else:
            result = meta_values.call(func, args, kwargs, metas_in((*args, *kwargs.values())))
        for tensor in metas_in(args):
            if size := self._track_storage(tensor, is_counted=False):
                self.inputs += size
                base = tensor if tensor._base is None else tensor._base
                self.extends_a_graph |= base.grad_fn is not None
        size = sum(self._track_storage(each, is_counted=True) for each in metas_in([result]))
        if size:
            self._allocated(size, line)
        return result

    def _track_storage(self, tensor: Tensor, is_counted: bool) -> int:
        """Start tracking the tensor's storage, and return its bytes, or 0 if it is already known.

        If it `is_counted`, its bytes are taken off the live total when it is freed.
        """
        if tensor.layout != torch.strided:
            return 0
        storage = tensor.untyped_storage()
        if (key := storage._cdata) in self._known:
            return 0
        size = -(-storage.nbytes() // _BLOCK) * _BLOCK

        def freed(_: object) -> None:
            del self._known[key]
            if is_counted:
                self._live -= size

        self._known[key] = weakref.ref(storage, freed)
        return size

    def _allocated(self, size: int, line: tuple[str, int] | None) -> None:
        """Add an allocation to the live total, and update the peak."""
        self._live += size
        self.sizes.append(self._live)
        if self._live > self.peak:
            self.peak, self.peak_line = self._live, line or self._line_of_running_node()
        if not self.forward and not self.autocast_line and _open_autocasts() > self._autocasts:
            self.autocast_line = line

    def _line_of_running_node(self) -> tuple[str, int] | None:
        """Return the forward line that made the node which backward is now running."""
        node = torch._C._current_autograd_node()
        return self._lines.get(node._sequence_nr()) if node else None


def _open_autocasts() -> int:
    """Return how many torch.autocast blocks are open, whether they are enabled or not.

    Without a GPU, torch.autocast("cuda") disables itself.
    """
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


_LEFT_OUT = (
    "The peak leaves out the allocator's fragmentation, kernels' workspaces and the CUDA context."
)


class Profile(NamedTuple):
    """The bytes above the weights, over a forward and a backward pass."""

    sizes: list[int]  # after each op that allocated
    forward: int  # how many of those are the forward pass's
    arrivals: list[tuple[int, Tensor]]  # a parameter, and how many sizes came before its gradient
    inputs: int  # the bytes that were there before the pass, besides the weights, and were read


class Passes:
    """The forward and backward passes of a meta model, with their memory counted.

    Calling the object runs the forward pass, and `backward` runs the other.
    """

    def __init__(
        self,
        model: nn.Module,
        function: Callable[[], object],
        values: MetaValues | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.model, self._function, self._values = model, function, values
        self._autocast = Autocast(autocast) if autocast else None
        weights = (*model.parameters(), *model.buffers())
        self._live = LiveBytes((weight for weight in weights if not is_lazy(weight)), values)
        self._was_lazy = any(map(is_lazy, weights))
        self.profile: Profile | None = None

    @classmethod
    def of(cls, model: nn.Module, function: Callable[[], object]) -> Passes:
        """Wrap the function in a Passes, unless it is one already.

        `gradwalk audit` makes its own, to set the options and to read the profile afterwards.
        """
        return function if isinstance(function, cls) else cls(model, function)

    def __call__(self) -> object:
        with self._counting(Autocast.forward):
            return self._function()

    def run(self) -> Profile:
        """Run both passes with no audit, and return their profile."""
        with undisturbed(self.model), cuda_kernels.assumed():
            outputs = self()
            if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
                return self.backward(flatten_outputs(outputs["loss"]))
            return self.backward(flatten_outputs(outputs))

    def backward(self, outputs: list[Endpoint]) -> Profile:
        """Run the backward pass, and return the profile of both. Each `.grad` is restored."""
        live, arrivals = self._live, list[tuple[int, Tensor]]()
        roots = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        if not roots:
            raise RuntimeError("no output requires grad")
        if live.extends_a_graph:
            raise RuntimeError("it would free a graph that was built outside the function")
        if self._was_lazy:
            raise RuntimeError("lazy modules made their weights in this pass; audit it again")
        live.turn()
        with contextlib.ExitStack() as stack:
            trained = [each for each in self.model.parameters() if each.requires_grad]
            for leaf in {*trained, *C.GraphQuery([*roots]).leaves()}:
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            for parameter in trained:
                hook = parameter.register_post_accumulate_grad_hook(
                    lambda weight: arrivals.append((len(live.sizes), weight))
                )
                stack.callback(hook.remove)
            with self._counting(Autocast.backward):
                ones = tuple(map(torch.ones_like, roots))
                # torch.autograd.backward would leave the function modes off for a recomputation.
                _engine_run_backward(tuple(roots), ones, False, False, (), True, True)
        self.profile = Profile(live.sizes, live.forward, arrivals, live.inputs)
        return self.profile

    def with_peak(self, kept: Memory, outputs: list[Endpoint]) -> Memory:
        """Return `kept` with the peak added, or with a note on why the peak is unknown.

        This runs the backward pass, which frees the graph.
        """
        live, notes = self._live, (*kept.notes, *self._notes_on_autocast())
        try:
            profile = self.backward(outputs)
        except Exception as error:
            reason = f"The peak is unknown, since backward was not measured. ({first_line(error)})"
            return dataclasses.replace(kept, notes=(*notes, reason))
        place, sources = None, kept._sources
        if live.peak_line:
            place = "{}:{}".format(*live.peak_line)
            sources = sources | {place: linecache.getline(*live.peak_line).strip()}
        return dataclasses.replace(
            kept,
            peak=live.peak,
            peak_line=place,
            notes=(*notes, _LEFT_OUT),
            _curve=Curve.of(profile.sizes[: live.forward], profile.sizes[live.forward :]),
            _sources=sources,
        )

    @contextlib.contextmanager
    def _counting(
        self, casting: Callable[[Autocast], contextlib.AbstractContextManager[None]]
    ) -> Iterator[None]:
        """Count memory in the block. `casting` is the method of Autocast for this pass."""
        with (
            casting(self._autocast) if self._autocast else contextlib.nullcontext(),
            self._values.literals if self._values else contextlib.nullcontext(),
            self._live,
        ):
            yield

    def _notes_on_autocast(self) -> Iterator[str]:
        """Yield a note if the program has its own autocast block, which meta tensors ignore."""
        if self._live.autocast_line:
            file, line = self._live.autocast_line
            if self._autocast:
                remedy = "The dtype of --autocast was used there too."
            else:
                remedy = "If it turns autocast on, use `gradwalk audit --autocast DTYPE`."
            yield (
                f"The torch.autocast block round {os.path.basename(file)}:{line} has no effect on "
                f"the meta device. {remedy}"
            )
