"""Run the real engine for information only: the graph, `.grad` and the random state survive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gradwalk._evidence.arguments import Endpoint, requires_grad
from gradwalk._evidence.state import random_state_kept
from gradwalk._extension.load import C
from gradwalk._frameworks.ddp import is_static_graph_sink
from gradwalk._frameworks.fsdp import any_in_fsdp
from gradwalk._torch.modules import lacks_values

T = TypeVar("T")


class EngineUnavailable(Exception):
    """The engine cannot run on this graph and keep it. The message says why."""


class Engine:
    """Backward passes from `outputs`, all with the same seeds."""

    def __init__(self, graph: C.GraphQuery, outputs: Sequence[Endpoint]) -> None:
        self._graph = graph
        self._outputs = [output for output in outputs if requires_grad(output)]
        leaves = graph.leaves()
        if not self._outputs:
            raise EngineUnavailable("no output requires grad")
        if graph.has_checkpoint():
            raise EngineUnavailable("a reentrant checkpoint cannot run backward and keep the graph")
        if any_in_fsdp(leaves):
            raise EngineUnavailable("a backward pass would change FSDP's state")
        if any(map(is_static_graph_sink, graph.ddp_sinks())):
            raise EngineUnavailable("a backward pass would make DDP's static graph communicate")
        if any(map(lacks_values, leaves)):
            raise EngineUnavailable("meta and fake tensors have no values")
        self._devices = {leaf.device for leaf in leaves}
        generator = torch.Generator().manual_seed(0)
        with self._undisturbed():
            self._seeds = [_seed(output, generator) for output in self._outputs]

    @contextlib.contextmanager
    def probing(self, suspects: Sequence[int] = ()) -> Iterator[C.EdgeProbe]:
        """Wrap calls of `grad` in this. It turns the engine's errors into EngineUnavailable."""
        probe = C.EdgeProbe(self._graph, [*suspects])
        try:
            with self._undisturbed():
                yield probe
        finally:
            probe.finish()

    def grad(self, inputs: Sequence[Endpoint], scale: float = 1) -> Sequence[Tensor | None]:
        return torch.autograd.grad(
            self._outputs,  # type: ignore[arg-type]
            inputs,  # type: ignore[arg-type]
            self._seeds if scale == 1 else [seed * scale for seed in self._seeds],
            retain_graph=True,
            allow_unused=True,
        )

    def look_at(
        self, inputs: list[Endpoint], look: Callable[[Tensor | None], T], scale: float = 1
    ) -> list[T]:
        """As `map(look, grad(inputs))`, but a leaf's gradient is let go once it has been seen."""
        seen: dict[int, T] = {}
        distinct = list({id(each): each for each in inputs}.values())
        sink = C.GradientSink(distinct, lambda index, grad: seen.update({index: look(grad)}))
        try:
            gradients = self.grad(distinct, scale)
        finally:
            sink.finish()
        by_id = {
            id(each): seen[index] if index in seen else look(gradients[index])
            for index, each in enumerate(distinct)
        }
        return [by_id[id(each)] for each in inputs]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        try:
            with random_state_kept(self._devices), torch.inference_mode(False):
                yield
        except Exception as error:  # a custom backward or a hook may raise anything
            raise EngineUnavailable(_reason(error)) from error


def _seed(output: Endpoint, generator: torch.Generator) -> Tensor:
    """Random values, since ones give a false zero behind softmax or LayerNorm."""
    like = output.detach() if isinstance(output, Tensor) else C.zeros_for([output])
    if like.is_sparse:
        like = like.coalesce().clone()
        like.values().copy_(_seed(like.values(), generator))
        return like
    if type(like) is not Tensor or like.layout != torch.strided or like.is_nested:
        return torch.randn_like(like)  # takes no generator; the caller restores the global one
    dtype = torch.complex64 if like.is_complex() else torch.float32
    values = torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu")
    return values.to(like.device, like.dtype)


def _reason(error: Exception) -> str:
    text = str(error)
    if "second time" in text:
        return "an earlier backward pass has freed the graph"
    if "donated buffer" in text:
        return "a compiled region with donated buffers cannot run backward and keep the graph"
    first_sentence = text.strip().partition("\n")[0].partition(". ")[0]
    return f"backward raises {type(error).__name__}: {first_sentence}"
