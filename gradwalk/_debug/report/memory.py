"""What a graph keeps for backward and what a step needs on a GPU, as plain data and tables."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradwalk._debug.report.finding import Place
from gradwalk._debug.report.names import in_bytes, printable, ranges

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


def _plan_table(plan: MemoryPlan) -> Iterator[tuple[str, str]]:
    """Lines of text, each with its style."""
    yield {True: "bold green", False: "bold red", None: "bold"}[plan.fits], verdict(plan)
    for title, rows in sections(plan):
        yield from [("", ""), ("bold", title)]
        width = max(len(label) for label, _, _ in rows)
        for label, size, remark in rows:
            yield "", f"{in_bytes(size):>13}  {label:<{width}}   {remark}".rstrip()
    yield "", ""
    yield from (("dim", note) for note in plan.notes)


#: Keys for what cannot be placed. No module or file has such a name.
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
    return dict(sorted(sizes.items(), key=lambda item: (-item[1], item[0])))


def headline(memory: Memory) -> str:
    devices = ", ".join(f"{in_bytes(size)} on {name}" for name, size in memory.by_device.items())
    where = f" ({devices})" if len(memory.by_device) > 1 else ""
    return (
        f"{in_bytes(memory.total)} kept for backward{where}, beside {in_bytes(memory.weights)} of "
        f"weights and {in_bytes(memory.gradients)} of gradients"
    )


def about_the_peak(memory: Memory) -> tuple[str, str]:
    """A sentence, and the line's place with its text."""
    sentence = (
        f"{in_bytes(memory.peak or 0)} above the weights at the peak, in the "
        f"{memory._curve.phase_of_peak} pass"
    )
    if memory.peak_line is None:
        return sentence, ""
    place = os.path.basename(memory.peak_line)
    return f"{sentence} of", f"{place}   {memory._sources.get(memory.peak_line, '')}".strip()


@dataclasses.dataclass
class Branch:
    """A module with all that is under it, where layers that differ only in number are one."""

    name: str = ""
    size: int = 0
    own: int = 0  # kept by its own ops
    numbers: set[int] = dataclasses.field(default_factory=set)
    children: dict[str, Branch] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        listed = ranges(self.numbers) if self.numbers else self.name
        return f"{{{listed}}}" if len(self.numbers) > 1 else listed

    @property
    def largest_first(self) -> list[Branch]:
        return sorted(self.children.values(), key=lambda child: -child.size)


def module_tree(memory: Memory) -> Branch:
    root = Branch(size=memory.total)
    for name, size in memory.by_module.items():
        branch = root
        for part in name.split(".", _DEEPEST):
            is_number = part.isascii() and part.isdigit()
            branch = branch.children.setdefault("." if is_number else part, Branch(part))
            branch.size += size
            branch.numbers.update([int(part)] if is_number else [])
        branch.own += size
    return root


def _folded(memory: Memory) -> dict[str, int]:
    queue = [(child.label, child) for child in module_tree(memory).children.values()]
    for path, branch in queue:
        queue += [(f"{path}.{child.label}", child) for child in branch.children.values()]
    return largest_first({path: branch.own for path, branch in queue if branch.own})


def lines_with_sources(memory: Memory) -> Iterator[tuple[str, int, str]]:
    for key, size in memory.by_line.items():
        file, _, line = key.rpartition(":")
        place = str(Place(file, int(line))) if line.isdecimal() else key
        yield place, size, memory._sources.get(key, "")


def table(memory: Memory) -> list[tuple[str, str]]:
    """Lines of text, each with its style."""

    def section(title: str, rows: Iterable[tuple[str, int]]) -> Iterator[tuple[str, str]]:
        listed = list(rows)
        if len(listed) > _ROWS + 1:
            rest = sum(size for _, size in listed[_ROWS:])
            listed[_ROWS:] = [(f"{len(listed) - _ROWS:,} more", rest)]
        yield from [("", ""), ("bold", title)] if listed else []
        for label, size in listed:
            yield "", f"{in_bytes(size):>13} {size / memory.total:>4.0%}  {label}"

    lines = (
        (f"{os.path.basename(place)}   {source}".strip()[:79], size)
        for place, size, source in lines_with_sources(memory)
    )
    sentence, line = about_the_peak(memory)
    peak = [("bold", sentence), ("", f"    {line}"[:99].rstrip())]
    return [
        ("bold", headline(memory)),
        *(peak[: 1 + bool(line)] if memory.peak is not None else []),
        *section("by module", _folded(memory).items()),
        *section("by line", lines),
        *section("by op", memory.by_op.items()),
        *[("", "")] * bool(memory.notes),
        *(("dim", note) for note in memory.notes),
        *([("", ""), *_plan_table(memory.plan)] if memory.plan else []),
    ]
