"""Work out, from one measured pass, the bytes on each GPU and the largest batch that fits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from gradwalk._debug.report.memory import Curve, MemoryPlan
from gradwalk._debug.report.names import CannotRun, counted, first_line
from gradwalk._debug.report.report import Report
from gradwalk._models.forward import Audited
from gradwalk._models.hf.quantization import layers_of, stored_bytes
from gradwalk._models.peak import Profile

#: ZeRO's stages 0 to 3. Each also shards what those before it do.
SHARDS = ("none", "optimizer", "gradients", "full")

_MOMENTS = {"adamw": 2, "sgd": 1}


class Setup(NamedTuple):
    """The optimizer, the number of GPUs and the sharding of a training run."""

    optimizer: str = "adamw"
    gpus: int = 1
    shard: str = "none"

    def shards(self, what: str) -> bool:
        """Return whether this setup shards at least as much as the stage `what` of SHARDS."""
        return self.gpus > 1 and SHARDS.index(self.shard) >= SHARDS.index(what)

    def share(self, size: int, what: str) -> int:
        """Return one GPU's part of `size` bytes, which are sharded from the stage `what` on."""
        return -(-size // self.gpus) if self.shards(what) else size


class Budget:
    """The bytes that one GPU holds during a training step, under a given setup.

    Sharded weights and gradients are gathered and reduced a layer at a time, as under FSDP2. What
    is in no layer, such as an embedding, is whole until backward ends.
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
        self.communication = self._gathered + self._buckets
        if setup.shards("gradients"):
            self.communication += in_flight

        self._resident = self.weights + self.optimizer + self._buckets + profile.inputs
        self.in_optimizer = self._resident + self.gradients + self.temporaries
        self._segments = list(self._between_gradients())
        self.activations = profile.inputs + max(
            max(segment.sizes) - segment.made for segment in self._segments
        )

    def over_the_passes(self) -> list[int]:
        """Return the bytes on the GPU after each allocation of the forward and backward passes."""
        return [size + segment.added for segment in self._segments for size in segment.sizes]

    def peaks(self) -> list[int]:
        """Return the peak of each part of the step. Each grows almost linearly with the batch."""
        return [
            self.in_optimizer,
            *(max(segment.sizes) + segment.added for segment in self._segments),
        ]

    def peaks_without_a_batch(self) -> list[int]:
        """Return what `peaks` would be with no inputs and no activations."""
        peaks = [self.in_optimizer, *(segment.made + segment.added for segment in self._segments)]
        return [peak - self._profile.inputs for peak in peaks]

    def total(self) -> int:
        """Return the peak of the whole step."""
        return max(self.peaks())

    def total_accumulating(self) -> int:
        """Return the step's peak when all the gradients of an earlier pass are still there."""
        passes = (
            max(segment.sizes) + segment.added - segment.kept + self.gradients
            for segment in self._segments
        )
        return max(self.in_optimizer, *passes)

    def total_under_deepspeed(self) -> int | None:
        """Return the step's peak under DeepSpeed, or None unless the gradients are sharded.

        DeepSpeed keeps master copies of float32 weights too and, at stage 3, keeps the gradients
        between passes.
        """
        if not self._setup.shards("gradients"):
            return None
        total = self.total_accumulating() if self._setup.shards("full") else self.total()
        return total + self._setup.share(self._without_masters, "optimizer")

    def _between_gradients(self) -> Iterator[_PassSegment]:
        """Split the profile at each arrival of a gradient, and yield the segments."""
        setup, sizes = self._setup, self._profile.sizes
        start = 0
        inside = outside = 0  # the bytes of the gradients so far, inside and outside the layers
        seen: set[Tensor] = set()
        for end, parameter in (*self._profile.arrivals, (len(sizes), None)):
            made = kept = held = inside + outside
            if setup.shards("gradients"):
                kept = setup.share(inside, "gradients")
                held = kept + min(inside, self._unreduced) + outside
            added = self._resident + self._gathered + held - made
            yield _PassSegment(sizes[start:end] or [made], made, kept, added)
            if parameter is not None and parameter not in seen:
                seen.add(parameter)
                if parameter in self._in_layers:
                    inside += parameter.nbytes
                else:
                    outside += parameter.nbytes
            start = end
        if setup.shards("gradients"):  # those outside the layers are copied, and reduced last
            added = self._resident + self.gradients + 2 * self._last_reduction
            yield _PassSegment([0], 0, self.gradients, added)


class _PassSegment(NamedTuple):
    """A part of the passes in which no parameter gets its gradient."""

    sizes: list[int]  # the live bytes after each allocation, as measured
    made: int  # the bytes of gradients that each of those sizes includes
    kept: int  # the bytes of those gradients that this GPU keeps
    added: int  # what to add to each size, to get the bytes that this GPU holds


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Return the total size of the tensors, with quantized weights at their stored size."""
    return sum(map(stored_bytes, tensors))


def _has_master(parameter: Tensor) -> bool:
    """Return whether the optimizer is assumed to keep a float32 copy of the parameter."""
    return parameter.element_size() < 4


def _state(parameter: Tensor, setup: Setup) -> int:
    """Return the bytes of the parameter's moments and master copy in the optimizer."""
    copies = _MOMENTS[setup.optimizer]
    if _has_master(parameter):
        copies += 1
    return copies * _in_full_precision(parameter)


def _temporary(parameter: Tensor, setup: Setup) -> int:
    """Return the bytes that the optimizer needs for the parameter only during its step.

    They hold a master's gradient, or else the square root of Adam's second moment.
    """
    has_temporary = _has_master(parameter) or setup.optimizer == "adamw"
    return _in_full_precision(parameter) if has_temporary else 0


def _in_full_precision(parameter: Tensor) -> int:
    """Return the parameter's bytes in float32, or in its own dtype if that is wider."""
    return parameter.numel() * max(parameter.element_size(), 4)


#: The share of a GPU that is left for what no pass on the meta device shows.
MARGIN = 0.1

_MOST_ROWS, _MOST_PASSES = 1 << 20, 24
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD with momentum"}


def with_plan(
    audited: Audited, setup: Setup, gpu_memory: int | None, say: Callable[[str], None]
) -> Report:
    """Return the audit's report with a plan of each GPU's memory.

    Given `gpu_memory` in bytes, the plan also says whether the step fits, the largest batch that
    does, and what else to try if it does not.
    """
    content, profile = audited.report._content, audited.profile
    assert content.memory is not None
    if profile is None:
        reasons = " ".join(content.memory.notes[1:]) or "Its parameters are not on the meta device."
        raise CannotRun(f"no plan can be made for this model; use --memory alone. {reasons}")
    budget = Budget(audited.model, profile, setup)
    sizes = budget.over_the_passes()
    shards = SHARDS if setup.gpus > 1 else ()
    plan = MemoryPlan(
        setup=_described(setup, audited.rows),
        weights=budget.weights,
        gradients=budget.gradients,
        optimizer=budget.optimizer,
        temporaries=budget.temporaries,
        activations=budget.activations,
        communication=budget.communication,
        total=budget.total(),
        total_accumulating=budget.total_accumulating(),
        total_deepspeed=budget.total_under_deepspeed(),
        by_shard={
            shard: Budget(audited.model, profile, setup._replace(shard=shard)).total()
            for shard in shards
        },
        notes=_assumptions(budget, setup),
        _curve=Curve.of(sizes[: profile.forward], sizes[profile.forward :], [budget.in_optimizer]),
    )
    if gpu_memory is not None:
        margin = round(MARGIN * gpu_memory)
        plan = dataclasses.replace(
            plan, gpu_memory=gpu_memory, margin=margin, fits=plan.total <= gpu_memory - margin
        )
        plan = _with_largest_batch(plan, audited, budget, setup, say)
        if not plan.fits:
            plan = _with_alternatives(plan, audited, setup, say)
    memory = dataclasses.replace(content.memory, plan=plan)
    return Report(dataclasses.replace(content, memory=memory))


def _described(setup: Setup, rows: int | None) -> str:
    """Describe the batch and the setup in words, for the report."""
    batch = f"a batch of {rows:,}, " if rows else ""
    shard = f" under --shard {setup.shard}" if setup.gpus > 1 else ""
    return f"{batch}{_OPTIMIZERS[setup.optimizer]} and {counted(setup.gpus, 'GPU')}{shard}"


def _assumptions(budget: Budget, setup: Setup) -> tuple[str, ...]:
    """Return notes on what the plan assumes about the optimizer and the sharding."""
    notes = []
    if budget.has_masters:
        notes.append(
            "The optimizer's state is in float32, with a master copy of each 16-bit weight. A "
            "torch optimizer that steps such weights directly needs less."
        )
    if setup.shards("gradients"):
        notes.append(
            "Each layer is sharded by itself, as under FSDP2. To DeepSpeed's figure, add the "
            "buckets that its config sets."
        )
    return tuple(notes)


def _with_largest_batch(
    plan: MemoryPlan, audited: Audited, budget: Budget, setup: Setup, say: Callable[[str], None]
) -> MemoryPlan:
    """Return the plan with the largest batch that fits, or a note on why that is unknown."""
    rows, at_batch, limit = audited.rows, audited.at_batch, plan.limit or 0
    unknown = "The largest batch is unknown"
    if rows is None or at_batch is None:
        return _noting(plan, f"{unknown}. Give the function a `batch` argument with a default.")
    measured = {0: budget.peaks_without_a_batch(), rows: budget.peaks()}

    def peaks_at(batch: int) -> list[int]:
        say(f"Trying a batch of {batch:,}")
        return Budget(*at_batch(batch), setup).peaks()

    try:
        largest = largest_batch(peaks_at, measured, limit)
    except Exception as error:
        return _noting(plan, f"{unknown}, since another batch failed. ({first_line(error)})")
    if largest is None:
        return _noting(plan, f"{unknown}: memory hardly grows with the batch.")
    return dataclasses.replace(plan, largest_batch=largest)


def largest_batch(
    peaks_at: Callable[[int], list[int]], measured: dict[int, list[int]], limit: int
) -> int | None:
    """Return a batch size that was measured to fit, where the next one was measured not to.

    Return 0 if nothing fits, and None if the search finds no such size. `measured` begins with the
    peaks of two batches, of which one is 0, and gains each batch that is tried.
    """
    if max(measured[0]) > limit:
        return 0
    for _ in range(_MOST_PASSES):
        low = max((rows for rows, peaks in measured.items() if max(peaks) <= limit))
        high = min((rows for rows in measured if rows > low), default=_MOST_ROWS + 1)
        if high == low + 1:
            return low if high in measured else None
        rows = min(max(_extrapolated(measured, limit), low + 1), high - 1)
        measured[rows] = peaks_at(rows)
    return None


def _extrapolated(measured: dict[int, list[int]], limit: int) -> int:
    """Estimate the batch at which a peak first meets the limit.

    Each peak is taken to lie on the line through the last two batches that were measured.
    """
    (small, before), (large, after) = sorted(list(measured.items())[-2:])
    if len(before) != len(after):
        before, after = [max(before)], [max(after)]
    crossings = (
        small + (limit - low) * (large - small) / (high - low)
        for low, high in zip(before, after, strict=True)
        if high > low
    )
    return math.floor(min(crossings, default=_MOST_ROWS))


def _with_alternatives(
    plan: MemoryPlan, audited: Audited, setup: Setup, say: Callable[[str], None]
) -> MemoryPlan:
    """Return the plan with the totals under other flags that might make the step fit."""
    totals = {}
    for flags, measure in audited.variants().items():
        say(f"Trying {flags}")
        try:
            totals[flags] = Budget(*measure(), setup).total()
        except Exception as error:
            plan = _noting(plan, f"{flags} could not be tried. ({first_line(error)})")
    if setup.gpus == 1 and audited.profile:  # with more GPUs, by_shard has the further stages
        sharded = Budget(audited.model, audited.profile, setup._replace(gpus=8, shard="full"))
        totals["--gpus 8 --shard full"] = sharded.total()
    return dataclasses.replace(plan, alternatives=totals)


def _noting(plan: MemoryPlan, note: str) -> MemoryPlan:
    return dataclasses.replace(plan, notes=(*plan.notes, note))
