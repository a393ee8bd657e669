"""Run the real engine for information only: the graph, `.grad` and the random state survive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from gradwalk._walk.arguments import Endpoint, requires_grad
from gradwalk._walk.load import W
from gradwalk._walk.parameters import any_in_fsdp

T = TypeVar("T")


class EngineUnavailable(Exception):
    """The engine cannot run on this graph and keep it. The message says why."""


class Engine:
    """Runs backward passes from `outputs`, all with the same random seed gradients.

    Making one raises EngineUnavailable if a pass could not run, or would change the program's
    state.
    """

    def __init__(self, outputs: Sequence[Endpoint]) -> None:
        self._graph = graph = W.Graph([*outputs])
        self._outputs = [output for output in outputs if requires_grad(output)]
        leaves = graph.leaves()
        if not self._outputs:
            raise EngineUnavailable("no output requires grad")
        if graph.has_checkpoint():
            raise EngineUnavailable("a reentrant checkpoint cannot run backward and keep the graph")
        if any_in_fsdp(leaves):
            raise EngineUnavailable("a backward pass would change FSDP's state")
        if any(getattr(sink.ddp_weakref(), "static_graph", False) for sink in graph.ddp_sinks()):
            raise EngineUnavailable("a backward pass would make DDP's static graph communicate")
        if any(map(lacks_values, leaves)):
            raise EngineUnavailable("meta and fake tensors have no values")
        self._devices = {leaf.device for leaf in leaves}
        generator = torch.Generator().manual_seed(0)
        with self._undisturbed():
            self._seeds = [_seed(output, generator) for output in self._outputs]

    def run(self, passes: Callable[[], T], is_alone: bool = True) -> T:
        """Call `passes` and return its result. Any error in it turns into EngineUnavailable.

        Call `grad` only inside `passes`. If `is_alone` is False, another thread may be reading the
        graph's hooks, so those of `retain_grad()` are not taken off meanwhile.
        """
        with self._undisturbed():
            return self._graph.sparing_retained(passes) if is_alone else passes()

    def grad(self, inputs: Sequence[Endpoint], scale: float = 1) -> Sequence[Tensor | None]:
        """Return the gradients of `inputs`, with the seeds multiplied by `scale`."""
        with _saved_tensors_kept(self._graph.custom_functions()) as storages:
            gradients = torch.autograd.grad(
                self._outputs,  # type: ignore[arg-type]
                inputs,  # type: ignore[arg-type]
                [seed.clone() if scale == 1 else seed * scale for seed in self._seeds],
                retain_graph=True,
                allow_unused=True,
            )
            return [each.clone() if _storage_of(each) in storages else each for each in gradients]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Keep the random state, leave inference mode, and turn errors into EngineUnavailable."""
        try:
            with random_state_kept(self._devices), torch.inference_mode(False):
                yield
        except Exception as error:  # a custom backward or a hook may raise anything
            raise EngineUnavailable(_reason(error)) from error


@contextlib.contextmanager
def _saved_tensors_kept(contexts: Sequence[Any]) -> Iterator[Collection[object]]:
    """Undo what custom backwards write over the tensors that they have kept, as Liger's do.

    No version counter tells of such a write, so all of them are copied into the host's memory.
    This yields the storages that will be restored.
    """
    copies: dict[torch.UntypedStorage, Tensor] = {}
    for context in contexts:
        kept = list(vars(context).values())
        with contextlib.suppress(RuntimeError):  # they are freed, and its backward may not care
            kept += context.saved_tensors
        for tensor in kept:
            storage = _storage_of(tensor)
            if storage is not None and storage not in copies:
                copies[storage] = _bytes_of(storage).to("cpu", copy=True)
    try:
        yield copies.keys()
    finally:
        for storage, copy in copies.items():
            now = _bytes_of(storage)
            if now.shape == copy.shape and not torch.equal(now.cpu(), copy):
                now.copy_(copy)


def _storage_of(tensor: object) -> torch.UntypedStorage | None:
    """Return the storage of a plain, dense tensor that has values, and None for anything else."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    if is_plain and isinstance(tensor, Tensor) and tensor.layout == torch.strided:
        return None if tensor.is_nested or tensor.is_meta else tensor.untyped_storage()
    return None


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """Return a tensor of bytes that shares this storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def lacks_values(tensor: Tensor) -> bool:
    """Return whether this is a meta or a fake tensor."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


@contextlib.contextmanager
def random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    """Restore the random state of the CPU and of `devices` at the end of the block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in devices:
            if hasattr(getattr(torch, device.type, None), "get_rng_state"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def _seed(output: Endpoint, generator: torch.Generator) -> Tensor:
    """Return a random gradient for `output`.

    A gradient of ones would give a false zero behind softmax or LayerNorm.
    """
    like = output.detach() if isinstance(output, Tensor) else W.zeros_for([output])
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
    """Say in a few words why a backward pass has failed."""
    text = str(error)
    if "second time" in text:
        return "an earlier backward pass has freed the graph"
    if "donated buffer" in text:
        return "a compiled region with donated buffers cannot run backward and keep the graph"
    first_sentence = text.strip().partition("\n")[0].partition(". ")[0]
    return f"backward raises {type(error).__name__}: {first_sentence}"
