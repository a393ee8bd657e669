"""Names, numbers and errors in few words, and safe to show."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence

#: Not one inside a key, as in `weights['0.bias']`.
_DOT = re.compile(r"\.(?![^[\]]*\])")


def _parts(name: str) -> list[str]:
    """The pattern looks ahead from every dot, which is slow in a long name."""
    return _DOT.split(name) if "]" in name else name.split(".")


def is_number(part: str) -> bool:
    """Return whether a part of a name is a number that prints as it is written, unlike `007`."""
    return part.isascii() and part.isdigit() and str(int(part)) == part


class Folder:
    """Folds sets of names out of one model's, as in `layers.{0..60}.self_attn.indexer`."""

    def __init__(self, all_names: Iterable[str]) -> None:
        self._modules: dict[tuple[int, str], int] = {}  # numbers, by the parent's and the name
        self._lineages: dict[str, list[int]] = {}
        self._sizes = self._count(all_names)

    def _lineage(self, name: str) -> list[int]:
        """A number for each of its prefixes. Tuples for them would be quadratic in its length."""
        if name not in self._lineages:
            modules, number = self._modules, -1
            self._lineages[name] = [
                number := modules.setdefault((number, part), len(modules)) for part in _parts(name)
            ]
        return self._lineages[name]

    def _count(self, names: Iterable[str]) -> collections.Counter[int]:
        return collections.Counter(itertools.chain.from_iterable(map(self._lineage, names)))

    def fold(self, names: Sequence[str], always: bool = False) -> list[str]:
        if len(names) <= 2 and not always:
            return list(names)
        sizes = self._count(names)

        def outermost(name: str) -> tuple[str, ...]:
            """A module stands for its parameters if all of them are meant."""
            lineage = enumerate(self._lineage(name), 1)
            depth = next((depth for depth, n in lineage if sizes[n] == self._sizes[n]), None)
            return tuple(_parts(name)[:depth])

        whole = map(outermost, names)
        paths = list(dict.fromkeys(whole))
        layers = {path: int(path[0]) for path in paths if len(path) == 1 and is_number(path[0])}
        first = [f"layer{'s' * (len(layers) > 1)} {ranges(layers.values())}"] if layers else []
        paths = [path for path in paths if path not in layers]  # those are an nn.Sequential's
        depth = max(map(len, paths), default=0)
        for position in reversed(range(depth)):
            paths = _merge(paths, position, numbers=True)
        for position in reversed(range(1, depth)):
            paths = _merge(paths, position, numbers=False)
        return first + [".".join(path) for path in paths]

    def summary(self, names: Sequence[str], width: int = 160) -> str:
        folded = self.fold(names)
        lengths = itertools.accumulate(len(name) + 2 for name in folded)
        shown = max(1, sum(length <= width for length in lengths))
        more = f" and {len(folded) - shown:,} more" if shown < len(folded) else ""
        return ", ".join(folded[:shown]) + more


def _merge(paths: list[tuple[str, ...]], position: int, numbers: bool) -> list[tuple[str, ...]]:
    """Join the paths that differ only in the part at `position`."""
    merged: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[str]] = {}
    for path in paths:
        part = path[position] if position < len(path) else "{"
        if is_number(part) if numbers else not part.startswith("{"):
            merged.setdefault((path[:position], path[position + 1 :]), []).append(part)
        else:
            merged[path, None] = []
    return [
        head if tail is None else (*head, _braces(parts, numbers), *tail)
        for (head, tail), parts in merged.items()
    ]


def _braces(parts: list[str], numbers: bool) -> str:
    if len(parts) == 1:
        return parts[0]
    if numbers:
        return "{" + ranges(map(int, parts)) + "}"
    return "{" + ",".join(parts if len(parts) <= 8 else [*parts[:8], "…"]) + "}"


def ranges(numbers: Iterable[int]) -> str:
    """As `0..5,9` or, where the steps are even, as `1,3,…,61`."""
    ordered = sorted(numbers)
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},…,{ordered[-1]}"
    by_run = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_run]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    return ",".join(words if len(words) <= 10 else [*words[:8], "…", words[-1]])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    """Return it with three significant digits, as in 0.5, 256 or 1.2e-07."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def in_bytes(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):,.1f} {unit}"
    return counted(size, "byte")


def amount(tensors: int, values: int) -> str:
    for scale, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if values >= scale:
            return f"{counted(tensors, 'tensor')}, {values / scale:.1f} {letter} values"
    return counted(tensors, "tensor") + (f", {counted(values, 'value')}" if values else "")


def printable(words: str) -> str:
    """Names and source lines come from outside, and must not steer the terminal."""
    if words.isprintable():
        return words
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


class CannotRun(Exception):
    """The command cannot do its job. The message is one line, with the remedy."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def printable_lines(words: str) -> str:
    """For text whose line breaks are meant."""
    return "\n".join(map(printable, words.split("\n")))


#: For contributors: show the traceback of a fault in gradwalk, and let debuggers into its hooks.
IS_DEBUGGED = os.environ.get("GRADWALK_DEBUG", "") not in ("", "0")
