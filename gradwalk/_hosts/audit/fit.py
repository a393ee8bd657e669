"""Will it fit? The plan for one GPU, the largest batch, and what would help."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from gradwalk._hosts.audit.budget import SHARDS, Budget, Setup
from gradwalk._hosts.audit.forward import Audited
from gradwalk._report.errors import CannotRun, first_line
from gradwalk._report.memory_plan import Curve, MemoryPlan
from gradwalk._report.names import counted
from gradwalk._report.report import Report

#: The share of a GPU that is left for what no pass on the meta device shows.
MARGIN = 0.1

_MOST_ROWS, _MOST_PASSES = 1 << 20, 24
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD with momentum"}


def with_plan(
    audited: Audited, setup: Setup, gpu_memory: int | None, say: Callable[[str], None]
) -> Report:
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
    batch = f"a batch of {rows:,}, " if rows else ""
    shard = f" under --shard {setup.shard}" if setup.gpus > 1 else ""
    return f"{batch}{_OPTIMIZERS[setup.optimizer]} and {counted(setup.gpus, 'GPU')}{shard}"


def _assumptions(budget: Budget, setup: Setup) -> tuple[str, ...]:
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
    """A batch that was measured to fit, where the next one was measured not to.

    `measured` begins with the peaks of two batches, of which one is 0.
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
    """Where the first peak meets the limit, on the lines through the last two batches."""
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
