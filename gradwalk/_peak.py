"""How much memory do a forward and a backward pass take at most? From the meta device."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from gradwalk._core.arguments import Endpoint, flatten_outputs
from gradwalk._evidence.state import undisturbed
from gradwalk._extension.load import C
from gradwalk._report.errors import first_line
from gradwalk._report.memory import Memory
from gradwalk._report.memory_plan import Curve
from gradwalk._torch import cuda_kernels
from gradwalk._torch.meta_autocast import Autocast
from gradwalk._torch.meta_memory import LiveBytes
from gradwalk._torch.meta_values import MetaValues
from gradwalk._torch.modules import is_lazy

_LEFT_OUT = (
    "The peak leaves out the allocator's fragmentation, kernels' workspaces and the CUDA context."
)


class Profile(NamedTuple):
    """The bytes above the weights, over a forward and a backward pass."""

    sizes: list[int]  # after each op that allocated
    forward: int  # how many of those are the forward pass's
    arrivals: list[tuple[int, Tensor]]  # a parameter, and how many sizes came before its gradient
    inputs: int


class Passes:
    """A call runs the forward pass of a meta model, and `backward` the other. Both are counted."""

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
        """The command makes its own, to set the options and to read the profile afterwards."""
        return function if isinstance(function, cls) else cls(model, function)

    def __call__(self) -> object:
        with self._counting(Autocast.forward):
            return self._function()

    def run(self) -> Profile:
        """Both passes, with no audit."""
        with undisturbed(self.model), cuda_kernels.assumed(True):
            outputs = self()
            if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
                return self.backward(flatten_outputs(outputs["loss"]))
            return self.backward(flatten_outputs(outputs))

    def backward(self, outputs: list[Endpoint]) -> Profile:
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
        """Runs the backward pass, which frees the graph."""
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
        with (
            casting(self._autocast) if self._autocast else contextlib.nullcontext(),
            self._values.literals if self._values else contextlib.nullcontext(),
            self._live,
        ):
            yield

    def _notes_on_autocast(self) -> Iterator[str]:
        if self._live.autocast_line:
            file, line = self._live.autocast_line
            remedy = (
                "--autocast held there too."
                if self._autocast
                else "If it turns autocast on, use `gradwalk audit --autocast DTYPE`."
            )
            yield (
                f"The torch.autocast block round {os.path.basename(file)}:{line} has no effect on "
                f"the meta device. {remedy}"
            )
