"""From one measured pass to the bytes on each GPU of a sharded run. This is all arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from gradwalk._hf.quantization import stored_bytes
from gradwalk._peak import Profile
from gradwalk._torch.layers import layers_of

#: ZeRO's stages 0 to 3. Each also shards what those before it do.
SHARDS = ("none", "optimizer", "gradients", "full")

_MOMENTS = {"adamw": 2, "sgd": 1}


class Setup(NamedTuple):
    optimizer: str = "adamw"
    gpus: int = 1
    shard: str = "none"

    def shards(self, what: str) -> bool:
        return self.gpus > 1 and SHARDS.index(self.shard) >= SHARDS.index(what)

    def share(self, size: int, what: str) -> int:
        return -(-size // self.gpus) if self.shards(what) else size


class Budget:
    """Sharded weights and gradients are gathered and reduced a layer at a time, as under FSDP2.

    What is in no layer, such as an embedding, is whole until backward ends.
    """

    def __init__(self, model: nn.Module, profile: Profile, setup: Setup) -> None:
        self._profile, self._setup = profile, setup
        layers = [set(layer.parameters()) for layer in layers_of(model)]
        self._in_layers: set[Tensor] = set().union(*layers)
        parameters = set[Tensor](model.parameters())
        trained = {parameter for parameter in parameters if parameter.requires_grad}
        # While one layer's gradients are reduced, the next layer's are made.
        self._unreduced = 2 * max((_bytes(layer & trained) for layer in layers), default=0)

        self.weights = setup.share(_bytes(parameters), "full") + _bytes(model.buffers())
        self.gradients = setup.share(_bytes(trained), "gradients")
        self.optimizer = setup.share(sum(_state(p, setup) for p in trained), "optimizer")
        self.temporaries = setup.share(sum(_temporary(p, setup) for p in trained), "optimizer")
        self.has_masters = any(map(_has_master, trained))
        self._without_masters = _bytes(p for p in trained if not _has_master(p))

        self._gathered = self._buckets = self._last_reduction = 0
        outside = parameters - self._in_layers
        if setup.shards("full"):  # the layer that runs, and the next one
            self._gathered = _bytes(outside) + sum(sorted(map(_bytes, layers))[-2:])
        if setup.shards("gradients"):
            self._last_reduction = _bytes(outside & trained)
        elif setup.gpus > 1:  # DDP reduces a copy of the gradients
            self._buckets = _bytes(trained)
        in_flight = min(self._unreduced, _bytes(trained & self._in_layers)) + self._last_reduction
        self.communication = self._gathered + self._buckets + in_flight * setup.shards("gradients")

        self._resident = self.weights + self.optimizer + self._buckets + profile.inputs
        self.in_optimizer = self._resident + self.gradients + self.temporaries
        self._stretches = list(self._between_gradients())
        self.activations = profile.inputs + max(max(s.sizes) - s.made for s in self._stretches)

    def over_the_passes(self) -> list[int]:
        return [size + stretch.added for stretch in self._stretches for size in stretch.sizes]

    def peaks(self) -> list[int]:
        """The most in each part of the step. With the batch, each grows nearly in a line."""
        return [self.in_optimizer, *(max(s.sizes) + s.added for s in self._stretches)]

    def peaks_without_a_batch(self) -> list[int]:
        peaks = [self.in_optimizer, *(s.made + s.added for s in self._stretches)]
        return [peak - self._profile.inputs for peak in peaks]

    def total(self) -> int:
        return max(self.peaks())

    def total_accumulating(self) -> int:
        """With all the gradients of an earlier pass still there."""
        passes = (max(s.sizes) + s.added - s.kept + self.gradients for s in self._stretches)
        return max(self.in_optimizer, *passes)

    def total_under_deepspeed(self) -> int | None:
        """It keeps masters of float32 weights too and, at stage 3, the gradients between passes."""
        if not self._setup.shards("gradients"):
            return None
        total = self.total_accumulating() if self._setup.shards("full") else self.total()
        return total + self._setup.share(self._without_masters, "optimizer")

    def _between_gradients(self) -> Iterator[_Stretch]:
        setup, sizes = self._setup, self._profile.sizes
        start = inside = outside = 0
        seen: set[Tensor] = set()
        for end, parameter in (*self._profile.arrivals, (len(sizes), None)):
            made = kept = held = inside + outside
            if setup.shards("gradients"):
                kept = setup.share(inside, "gradients")
                held = kept + min(inside, self._unreduced) + outside
            added = self._resident + self._gathered + held - made
            yield _Stretch(sizes[start:end] or [made], made, kept, added)
            if parameter is not None and parameter not in seen:
                seen.add(parameter)
                inside += parameter.nbytes * (parameter in self._in_layers)
                outside += parameter.nbytes * (parameter not in self._in_layers)
            start = end
        if setup.shards("gradients"):  # those outside the layers are copied, and reduced last
            added = self._resident + self.gradients + 2 * self._last_reduction
            yield _Stretch([0], 0, self.gradients, added)


class _Stretch(NamedTuple):
    """A part of the passes in which no parameter gets its gradient."""

    sizes: list[int]  # as measured
    made: int  # the gradients in each of those
    kept: int  # what this GPU keeps of them
    added: int  # to each size, to give what this GPU holds


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(stored_bytes, tensors))


def _has_master(parameter: Tensor) -> bool:
    return parameter.element_size() < 4


def _state(parameter: Tensor, setup: Setup) -> int:
    return (_MOMENTS[setup.optimizer] + _has_master(parameter)) * _in_full_precision(parameter)


def _temporary(parameter: Tensor, setup: Setup) -> int:
    """A master's gradient, or else the square root of Adam's second moment."""
    has_one = _has_master(parameter) or setup.optimizer == "adamw"
    return _in_full_precision(parameter) if has_one else 0


def _in_full_precision(parameter: Tensor) -> int:
    return parameter.numel() * max(parameter.element_size(), 4)
