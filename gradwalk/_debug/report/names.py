"""Format names, numbers and errors briefly, and make text safe to show in a terminal."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence

#: Matches a dot between the parts of a name, but not one inside a key, as in `weights['0.bias']`.
_DOT = re.compile(r"\.(?![^[\]]*\])")


def _parts(name: str) -> list[str]:
    """Split a name at its dots, other than those inside square brackets.

    The pattern is used only where needed: it looks ahead from every dot, which is slow in a long
    name.
    """
    return _DOT.split(name) if "]" in name else name.split(".")


def is_number(part: str) -> bool:
    """Return whether a part of a name is a number that prints as it is written, unlike `007`."""
    return part.isascii() and part.isdigit() and str(int(part)) == part


class Folder:
    """Abbreviates lists of one model's names, as in `layers.{0..60}.self_attn.indexer`."""

    def __init__(self, all_names: Iterable[str]) -> None:
        #: The number of each prefix, by its parent's number and its own last part.
        self._modules: dict[tuple[int, str], int] = {}
        self._lineages: dict[str, list[int]] = {}
        self._sizes = self._count(all_names)

    def _lineage(self, name: str) -> list[int]:
        """Return a number for each prefix of a name, from the outermost module to the whole name.

        Tuples of the parts would take space that is quadratic in the name's length.
        """
        if name not in self._lineages:
            lineage, number = [], -1
            for part in _parts(name):
                number = self._modules.setdefault((number, part), len(self._modules))
                lineage.append(number)
            self._lineages[name] = lineage
        return self._lineages[name]

    def _count(self, names: Iterable[str]) -> collections.Counter[int]:
        """Count how many of the names lie under each prefix, by the prefix's number."""
        return collections.Counter(itertools.chain.from_iterable(map(self._lineage, names)))

    def fold(self, names: Sequence[str], always: bool = False) -> list[str]:
        """Return a few patterns that stand for the names. Two or fewer stay, unless `always`."""
        if len(names) <= 2 and not always:
            return list(names)
        sizes = self._count(names)

        def outermost(name: str) -> tuple[str, ...]:
            """Return the path of the outermost module whose parameters are all in `names`."""
            lineage = enumerate(self._lineage(name), 1)
            depth = next((depth for depth, n in lineage if sizes[n] == self._sizes[n]), None)
            return tuple(_parts(name)[:depth])

        whole = map(outermost, names)
        paths = list(dict.fromkeys(whole))
        # A bare number is a layer of an nn.Sequential.
        layers = {path: int(path[0]) for path in paths if len(path) == 1 and is_number(path[0])}
        first = []
        if layers:
            noun = "layers" if len(layers) > 1 else "layer"
            first.append(f"{noun} {ranges(layers.values())}")
        paths = [path for path in paths if path not in layers]
        depth = max(map(len, paths), default=0)
        for position in reversed(range(depth)):
            paths = _merge(paths, position, numbers=True)
        for position in reversed(range(1, depth)):
            paths = _merge(paths, position, numbers=False)
        return first + [".".join(path) for path in paths]

    def summary(self, names: Sequence[str], width: int = 160) -> str:
        """Return the folded names on one line of about `width` columns, and count any left out."""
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
        can_merge = is_number(part) if numbers else not part.startswith("{")
        if can_merge:
            merged.setdefault((path[:position], path[position + 1 :]), []).append(part)
        else:
            merged[path, None] = []
    return [
        head if tail is None else (*head, _braces(parts, numbers), *tail)
        for (head, tail), parts in merged.items()
    ]


def _braces(parts: list[str], numbers: bool) -> str:
    """Return alternative parts of a name as one, such as `{0..5}` or `{q_proj,v_proj}`."""
    if len(parts) == 1:
        return parts[0]
    if numbers:
        return "{" + ranges(map(int, parts)) + "}"
    return "{" + ",".join(parts if len(parts) <= 8 else [*parts[:8], "…"]) + "}"


def ranges(numbers: Iterable[int]) -> str:
    """Abbreviate integers as `0..5,9` or, if they are evenly spaced, as `1,3,…,61`."""
    ordered = sorted(numbers)
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},…,{ordered[-1]}"
    by_run = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_run]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    return ",".join(words if len(words) <= 10 else [*words[:8], "…", words[-1]])


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    """Format a number with about three significant digits, as in 0.5, 256 or 1.2e-07."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def in_bytes(size: int) -> str:
    """Format a size in the largest binary unit that it fills, as in "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):,.1f} {unit}"
    return counted(size, "byte")


def amount(tensors: int, values: int) -> str:
    """Return words such as "74 tensors, 81.9 M values"."""
    for scale, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if values >= scale:
            return f"{counted(tensors, 'tensor')}, {values / scale:.1f} {letter} values"
    if values:
        return f"{counted(tensors, 'tensor')}, {counted(values, 'value')}"
    return counted(tensors, "tensor")


def printable(words: str) -> str:
    """Escape unprintable characters, so that no name or source line can control the terminal."""
    if words.isprintable():
        return words
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


class CannotRun(Exception):
    """The command cannot do its job. The message is one line, with the remedy."""


def first_line(error: BaseException) -> str:
    """Return an error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def printable_lines(words: str) -> str:
    """Escape unprintable characters as `printable` does, but keep the line breaks."""
    return "\n".join(map(printable, words.split("\n")))


#: For contributors: show the traceback of a fault in gradwalk, and let debuggers into its hooks.
IS_DEBUGGED = os.environ.get("GRADWALK_DEBUG", "") not in ("", "0")
