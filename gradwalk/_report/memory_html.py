"""A graph's memory as bars on the module tree, and on the largest lines and ops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from gradwalk._report import memory_plan
from gradwalk._report.escaping import escape
from gradwalk._report.memory import (
    Branch,
    Memory,
    about_the_peak,
    headline,
    lines_with_sources,
    module_tree,
)
from gradwalk._report.memory_chart import chart
from gradwalk._report.names import in_bytes

_ROWS = 12
#: A module is shown open if it has this share of the total.
_OPEN_SHARE = 0.1


def section(memory: Memory) -> Iterator[str]:
    if memory.plan:
        yield from _plan(memory.plan)
    yield f"<h2>Memory</h2><p>{escape(headline(memory))}.</p>"
    if memory.peak is not None:
        sentence, line = map(escape, about_the_peak(memory))
        yield f"<p>{sentence} <code>{line}</code></p>"
        yield from () if memory.plan else chart(memory._curve, None)
    yield '<div class="memory">'
    parts = {
        "kept for backward": memory.total,
        "weights": memory.weights,
        "gradients": memory.gradients,
    }
    yield from _rows("", ((name, size, "") for name, size in parts.items()), sum(parts.values()))
    if memory.by_module:
        yield "<h3>Kept for backward, by module</h3>"
        yield from _branches(module_tree(memory), memory.total)
    yield from _rows("By line", lines_with_sources(memory), memory.total)
    yield from _rows("By op", ((op, size, "") for op, size in memory.by_op.items()), memory.total)
    yield "</div>"
    yield from (f'<p class="remarks">{escape(note)}</p>' for note in memory.notes)


def _plan(plan: memory_plan.MemoryPlan) -> Iterator[str]:
    mood = {True: "ok", False: "failed", None: ""}[plan.fits]
    yield f'<h2>A step on one GPU</h2><p class="{mood}">{escape(memory_plan.verdict(plan))}</p>'
    yield from chart(plan._curve, plan.limit)
    yield '<div class="memory">'
    for title, rows in memory_plan.sections(plan):
        yield from _rows(title.capitalize(), rows, max(plan.total, *(size for _, size, _ in rows)))
    yield "</div>"
    yield from (f'<p class="remarks">{escape(note)}</p>' for note in plan.notes)


def _row(label: str, size: int, total: int, aside: str = "") -> str:
    share = size / total if total else 0
    return (
        f'<code>{escape(label)}</code><span class="aside">{escape(aside)}</span>'
        f'<span class="size">{in_bytes(size)}</span><span class="bar" role="img" '
        f'aria-label="{share:.0%}"><span style="width:{share:.1%}"></span></span>'
    )


def _rows(title: str, rows: Iterable[tuple[str, int, str]], total: int) -> Iterator[str]:
    rest = iter(rows)
    shown = list(itertools.islice(rest, _ROWS))
    if others := [size for _, size, _ in rest]:
        shown.append((f"{len(others):,} more", sum(others), ""))
    if shown and title:
        yield f"<h3>{title}</h3>"
    for label, size, aside in shown:
        yield f'<div class="leaf">{_row(label, size, total, aside)}</div>'


def _branches(parent: Branch, total: int) -> Iterator[str]:
    for branch in parent.largest_first:
        label, copies = branch.label, max(len(branch.numbers), 1)
        while len(branch.children) == 1 and not branch.own:
            [branch] = branch.children.values()
            label, copies = f"{label}.{branch.label}", copies * max(len(branch.numbers), 1)
        each = f"{in_bytes(branch.size // copies)} each" if copies > 1 else ""
        row = _row(label, branch.size, total, each)
        if not branch.children:
            yield f'<div class="leaf">{row}</div>'
            continue
        state = " open" if branch.size >= _OPEN_SHARE * total else ""
        yield f"<details{state}><summary>{row}</summary>"
        yield from _rows("", [("its own ops", branch.own, "")] if branch.own else [], total)
        yield from _branches(branch, total)
        yield "</details>"
