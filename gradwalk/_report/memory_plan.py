"""What a training step needs on one GPU, as plain data and as a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradwalk._report.names import in_bytes

_POINTS = 120  # of a curve, for each pass


class Curve(NamedTuple):
    """Bytes in use over each phase of a step, thinned out for a drawing."""

    forward: tuple[int, ...] = ()
    backward: tuple[int, ...] = ()
    optimizer: tuple[int, ...] = ()

    @classmethod
    def of(cls, *phases: Sequence[int]) -> Curve:
        return cls(*map(_thinned, phases))

    @property
    def phase_of_peak(self) -> str:
        phases = self._asdict()
        return max(phases, key=lambda name: max(phases[name], default=0))


def _thinned(sizes: Sequence[int]) -> tuple[int, ...]:
    """The largest of each stretch, so that the peak is among them."""
    stretch = len(sizes) // _POINTS + 1
    return tuple(max(sizes[start : start + stretch]) for start in range(0, len(sizes), stretch))


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """Bytes on one GPU. `total` is the most at any moment, so the parts add up to more."""

    setup: str
    weights: int
    gradients: int
    optimizer: int
    temporaries: int  # of the optimizer's step
    activations: int  # the batch, and the most that the passes hold beside gradients
    communication: int  # the gathered layers, and gradients on their way to other GPUs
    total: int
    total_accumulating: int  # if gradients are kept from one pass to the next
    total_deepspeed: int | None  # at its stages 2 and 3, without its buckets
    by_shard: dict[str, int]  # the total under each value of --shard
    gpu_memory: int | None = None
    margin: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    #: If it does not fit, the total with each of these further options.
    alternatives: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    _curve: Curve = dataclasses.field(default=Curve(), repr=False)

    @property
    def limit(self) -> int | None:
        return None if self.gpu_memory is None else self.gpu_memory - (self.margin or 0)


def verdict(plan: MemoryPlan) -> str:
    needs = f"{in_bytes(plan.total)} on each GPU, with {plan.setup}"
    if plan.gpu_memory is None:
        return f"A step needs {needs}."
    largest = {
        None: "",
        0: " No batch fits.",
    }.get(plan.largest_batch, f" The largest batch is {plan.largest_batch or 0:,} for each GPU.")
    return (
        f"It {'fits' if plan.fits else 'does not fit'} in {in_bytes(plan.gpu_memory)}, less a "
        f"margin of {in_bytes(plan.margin or 0)}: a step needs {needs}.{largest}"
    )


def sections(plan: MemoryPlan) -> Iterator[tuple[str, list[tuple[str, int, str]]]]:
    """Each has a title, and rows of a label, a size and a remark."""

    def compared(total: int) -> str:
        change = "less" if total < plan.total else "more"
        words = [f"{in_bytes(abs(plan.total - total))} {change}"] if total != plan.total else []
        if plan.limit is not None:
            words.append("fits" if total <= plan.limit else "does not fit")
        return ", ".join(words)

    parts = {
        "weights": plan.weights,
        "gradients": plan.gradients,
        "optimizer's state": plan.optimizer,
        "optimizer's temporaries": plan.temporaries,
        "activations": plan.activations,
        "communication": plan.communication,
    }
    yield "each part at its largest", [(name, size, "") for name, size in parts.items() if size]
    totals = {f"--shard {name}": total for name, total in plan.by_shard.items()} | plan.alternatives
    if plan.total_accumulating > plan.total:
        totals["gradient accumulation"] = plan.total_accumulating
    if plan.total_deepspeed is not None:
        totals["DeepSpeed"] = plan.total_deepspeed
    if totals:
        yield "the total with", [(name, total, compared(total)) for name, total in totals.items()]


def table(plan: MemoryPlan) -> Iterator[tuple[str, str]]:
    """Lines of text, each with its style."""
    yield {True: "bold green", False: "bold red", None: "bold"}[plan.fits], verdict(plan)
    for title, rows in sections(plan):
        yield from [("", ""), ("bold", title)]
        width = max(len(label) for label, _, _ in rows)
        for label, size, remark in rows:
            yield "", f"{in_bytes(size):>13}  {label:<{width}}   {remark}".rstrip()
    yield "", ""
    yield from (("dim", note) for note in plan.notes)
