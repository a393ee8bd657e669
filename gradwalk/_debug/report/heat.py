"""Arrange each module's numbers as the rows of a heat map, nested as the modules are."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradwalk._debug.report import names


class Row(NamedTuple):
    """One row of a heat map. It stands for one or more modules, and all that is inside them."""

    label: str
    values: Sequence[float]  # the largest of all the modules that it stands for; NaN for none
    least: Sequence[float]  # the smallest, likewise
    children: list[Row]


@dataclasses.dataclass
class _HeatBranch:
    """A module in the tree, with its own numbers and its submodules."""

    #: Its numbers, followed by those of each module that was merged into it.
    own: list[Sequence[float]] = dataclasses.field(default_factory=list)
    children: dict[str, _HeatBranch] = dataclasses.field(default_factory=dict)


def rows(
    by_module: Mapping[str, Sequence[float]], folding_key: Callable[[Sequence[float]], object]
) -> list[Row]:
    """Return the outermost rows of the heat map.

    Numbered modules, such as layers, share a row if `folding_key` gives the same results for
    everything inside them.
    """
    root = _HeatBranch()
    for name, values in by_module.items():
        module = root
        for part in (name or "(the model)").split(".", 32):
            module = module.children.setdefault(part, _HeatBranch())
        module.own.append(values)
    return _Folding(folding_key).rows_of(root)


class _Folding:
    """Turns a tree of modules into rows, and merges the numbered modules that are alike."""

    def __init__(self, folding_key: Callable[[Sequence[float]], object]) -> None:
        self._folding_key = folding_key

    def rows_of(self, parent: _HeatBranch) -> list[Row]:
        """Return the rows for a module's children. This merges children in place."""
        alike: dict[object, list[str]] = {}
        for name, child in parent.children.items():
            key = self._outline(child) if names.is_number(name) else name
            alike.setdefault(key, []).append(name)
        found = []
        for first, *others in alike.values():
            module = parent.children[first]
            for name in others:
                _absorb(module, parent.children[name])
            label = "{" + names.ranges(map(int, [first, *others])) + "}" if others else first
            found.append(self._row(label, module))
        return found

    def _row(self, label: str, module: _HeatBranch) -> Row:
        """Return a module's row. One with a single child and no numbers shares that child's row."""
        children = self.rows_of(module)
        if len(children) == 1 and not module.own:
            return children[0]._replace(label=f"{label}.{children[0].label}")
        highs = zip(*module.own, *(child.values for child in children), strict=True)
        lows = zip(*module.own, *(child.least for child in children), strict=True)
        return Row(
            label,
            [_extreme(max, own) for own in highs],
            [_extreme(min, own) for own in lows],
            children,
        )

    def _outline(self, module: _HeatBranch) -> object:
        """Return a value that is equal for modules that may share a row."""
        inner = tuple((name, self._outline(child)) for name, child in module.children.items())
        return frozenset(map(self._folding_key, module.own)), inner


def _absorb(module: _HeatBranch, other: _HeatBranch) -> None:
    """Add the numbers of a module that has the same outline, at every level."""
    module.own += other.own
    for name, child in module.children.items():
        _absorb(child, other.children[name])


def _extreme(pick: Callable[[list[float]], float], values: Sequence[float]) -> float:
    """Return `pick` of the values that are not NaN, or NaN if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return pick(known) if known else math.nan
