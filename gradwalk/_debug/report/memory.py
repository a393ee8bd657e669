"""Hold and tabulate what a graph keeps for backward, and what a step needs on a GPU."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradwalk._debug.report.finding import Place
from gradwalk._debug.report.names import in_bytes, printable, ranges

#: The most points that a curve has for each phase.
_POINTS = 120


class Curve(NamedTuple):
    """Bytes in use over each phase of a step, thinned out for a drawing."""

    forward: tuple[int, ...] = ()
    backward: tuple[int, ...] = ()
    optimizer: tuple[int, ...] = ()

    @classmethod
    def of(cls, *phases: Sequence[int]) -> Curve:
        """Return the curve of these sizes, which are given for each phase in order."""
        return cls(*map(_thinned, phases))

    @property
    def phase_of_peak(self) -> str:
        """The name of the phase in which the most bytes are in use."""
        phases = self._asdict()
        return max(phases, key=lambda name: max(phases[name], default=0))


def _thinned(sizes: Sequence[int]) -> tuple[int, ...]:
    """Reduce the sizes to at most `_POINTS`. Keep the largest of each run, so the peak stays."""
    stretch = len(sizes) // _POINTS + 1
    return tuple(max(sizes[start : start + stretch]) for start in range(0, len(sizes), stretch))


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """The bytes that a training step needs on one GPU.

    `total` is the most at any one moment, so the parts add up to more than that.
    """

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
        """The GPU's memory less the margin, or None if its memory was not given."""
        return None if self.gpu_memory is None else self.gpu_memory - (self.margin or 0)


def verdict(plan: MemoryPlan) -> str:
    """Return the words that say what a step needs and, if the GPU is known, whether it fits."""
    needs = f"{in_bytes(plan.total)} on each GPU, with {plan.setup}"
    if plan.gpu_memory is None:
        return f"A step needs {needs}."
    if plan.largest_batch is None:
        largest = ""
    elif plan.largest_batch == 0:
        largest = " No batch fits."
    else:
        largest = f" The largest batch is {plan.largest_batch:,} for each GPU."
    return (
        f"It {'fits' if plan.fits else 'does not fit'} in {in_bytes(plan.gpu_memory)}, less a "
        f"margin of {in_bytes(plan.margin or 0)}: a step needs {needs}.{largest}"
    )


def sections(plan: MemoryPlan) -> Iterator[tuple[str, list[tuple[str, int, str]]]]:
    """Yield the sections of a plan. Each has a title, and rows of a label, a size and a remark."""

    def compared(total: int) -> str:
        """Say how another total differs from the plan's, and whether it fits."""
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


def _plan_table(plan: MemoryPlan) -> Iterator[tuple[str, str]]:
    """Yield the plan as lines of `(style, text)`."""
    yield {True: "bold green", False: "bold red", None: "bold"}[plan.fits], verdict(plan)
    for title, rows in sections(plan):
        yield from [("", ""), ("bold", title)]
        width = max(len(label) for label, _, _ in rows)
        for label, size, remark in rows:
            yield "", f"{in_bytes(size):>13}  {label:<{width}}   {remark}".rstrip()
    yield "", ""
    yield from (("dim", note) for note in plan.notes)


#: The keys for bytes that belong to no known module or line. No real one has such a name.
UNTRACED, OUTSIDE_MODULES = "(untraced)", "(outside modules)"

_ROWS, _DEEPEST = 8, 32


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """The bytes that a graph keeps for backward: each storage once, without weights and buffers.

    Each `by_` dict adds up to `total`, the largest first. `by_module` and `by_line` need a trace,
    and are empty without one. `weights` and `gradients` are bytes too, and no part of `total`.

    `peak` is the most bytes above the weights in a forward and a backward pass, with the gradients,
    and `peak_line` is where. Both are predicted on the meta device, and are otherwise None. `plan`
    is set by the options of `gradwalk audit` that describe a training run.
    """

    total: int
    by_module: dict[str, int]
    by_line: dict[str, int]
    by_op: dict[str, int]
    by_device: dict[str, int]
    weights: int
    gradients: int
    notes: tuple[str, ...] = ()
    _sources: dict[str, str] = dataclasses.field(default_factory=dict)  # the text of each line
    peak: int | None = None
    peak_line: str | None = None
    plan: MemoryPlan | None = None
    _curve: Curve = Curve()  # noqa: RUF009 - a tuple

    def __repr__(self) -> str:
        return "\n".join(printable(text) for _, text in table(self))


Memory.__module__ = "gradwalk"


def largest_first(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes sorted from the largest down, and by name where they are equal."""
    return dict(sorted(sizes.items(), key=lambda item: (-item[1], item[0])))


def headline(memory: Memory) -> str:
    """Return the line that compares the bytes kept for backward with the weights and gradients."""
    devices = ", ".join(f"{in_bytes(size)} on {name}" for name, size in memory.by_device.items())
    where = f" ({devices})" if len(memory.by_device) > 1 else ""
    return (
        f"{in_bytes(memory.total)} kept for backward{where}, beside {in_bytes(memory.weights)} of "
        f"weights and {in_bytes(memory.gradients)} of gradients"
    )


def about_the_peak(memory: Memory) -> tuple[str, str]:
    """Return a sentence on the peak, and the line of code that completes it, or "" if unknown."""
    sentence = (
        f"{in_bytes(memory.peak or 0)} above the weights at the peak, in the "
        f"{memory._curve.phase_of_peak} pass"
    )
    if memory.peak_line is None:
        return sentence, ""
    place = os.path.basename(memory.peak_line)
    return f"{sentence} of", f"{place}   {memory._sources.get(memory.peak_line, '')}".strip()


@dataclasses.dataclass
class MemoryBranch:
    """A module and all that is under it. Layers that differ only in their number share a branch."""

    name: str = ""
    size: int = 0
    own: int = 0  # kept by its own ops
    numbers: set[int] = dataclasses.field(default_factory=set)
    children: dict[str, MemoryBranch] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        """The module's name, or the numbers of its layers, as in `{0..11}`."""
        listed = ranges(self.numbers) if self.numbers else self.name
        return f"{{{listed}}}" if len(self.numbers) > 1 else listed

    @property
    def largest_first(self) -> list[MemoryBranch]:
        """The children, from the one that keeps most bytes to the one that keeps least."""
        return sorted(self.children.values(), key=lambda child: -child.size)


def module_tree(memory: Memory) -> MemoryBranch:
    """Arrange the bytes that each module keeps as a tree, and return its root."""
    root = MemoryBranch(size=memory.total)
    for name, size in memory.by_module.items():
        branch = root
        for part in name.split(".", _DEEPEST):
            is_number = part.isascii() and part.isdigit()
            branch = branch.children.setdefault("." if is_number else part, MemoryBranch(part))
            branch.size += size
            if is_number:
                branch.numbers.add(int(part))
        branch.own += size
    return root


def _folded(memory: Memory) -> dict[str, int]:
    """Return the bytes that each module's own ops keep, with numbered layers added together."""
    queue = [(child.label, child) for child in module_tree(memory).children.values()]
    for path, branch in queue:
        queue += [(f"{path}.{child.label}", child) for child in branch.children.values()]
    return largest_first({path: branch.own for path, branch in queue if branch.own})


def lines_with_sources(memory: Memory) -> Iterator[tuple[str, int, str]]:
    """Yield the place, the size and the source text of each line that keeps memory."""
    for key, size in memory.by_line.items():
        file, _, line = key.rpartition(":")
        place = str(Place(file, int(line))) if line.isdecimal() else key
        yield place, size, memory._sources.get(key, "")


def table(memory: Memory) -> list[tuple[str, str]]:
    """Return the whole report on memory as lines of `(style, text)`."""

    def section(title: str, rows: Iterable[tuple[str, int]]) -> Iterator[tuple[str, str]]:
        """Yield a titled list of sizes, with the smallest added into one row if it is long."""
        listed = list(rows)
        if len(listed) > _ROWS + 1:
            rest = sum(size for _, size in listed[_ROWS:])
            listed[_ROWS:] = [(f"{len(listed) - _ROWS:,} more", rest)]
        if listed:
            yield "", ""
            yield "bold", title
        for label, size in listed:
            yield "", f"{in_bytes(size):>13} {size / memory.total:>4.0%}  {label}"

    lines = (
        (f"{os.path.basename(place)}   {source}".strip()[:79], size)
        for place, size, source in lines_with_sources(memory)
    )
    sentence, line = about_the_peak(memory)
    styled = [("bold", headline(memory))]
    if memory.peak is not None:
        styled.append(("bold", sentence))
        if line:
            styled.append(("", f"    {line}"[:99].rstrip()))
    styled += section("by module", _folded(memory).items())
    styled += section("by line", lines)
    styled += section("by op", memory.by_op.items())
    if memory.notes:
        styled.append(("", ""))
        styled += (("dim", note) for note in memory.notes)
    if memory.plan:
        styled.append(("", ""))
        styled += _plan_table(memory.plan)
    return styled
