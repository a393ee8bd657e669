"""A row of numbers for each module, folded as the module tree is, for a heat map."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradwalk._debug.report import names


class Row(NamedTuple):
    label: str
    values: Sequence[float]  # the largest of all the modules that it stands for; NaN for none
    least: Sequence[float]
    children: list[Row]


@dataclasses.dataclass
class _Module:
    own: list[Sequence[float]] = dataclasses.field(default_factory=list)  # more if it is folded
    children: dict[str, _Module] = dataclasses.field(default_factory=dict)


def rows(
    by_module: Mapping[str, Sequence[float]], look: Callable[[Sequence[float]], object]
) -> list[Row]:
    """Numbered modules become one row if `look` gives the same for all that is inside them."""
    root = _Module()
    for name, values in by_module.items():
        module = root
        for part in (name or "(the model)").split(".", 32):
            module = module.children.setdefault(part, _Module())
        module.own.append(values)
    return _Folding(look).rows_of(root)


class _Folding:
    def __init__(self, look: Callable[[Sequence[float]], object]) -> None:
        self._look = look

    def rows_of(self, parent: _Module) -> list[Row]:
        alike: dict[object, list[str]] = {}
        for name, child in parent.children.items():
            alike.setdefault(self._outline(child) if names.is_number(name) else name, []).append(
                name
            )
        found = []
        for first, *others in alike.values():
            module = parent.children[first]
            for name in others:
                _absorb(module, parent.children[name])
            label = "{" + names.ranges(map(int, [first, *others])) + "}" if others else first
            found.append(self._row(label, module))
        return found

    def _row(self, label: str, module: _Module) -> Row:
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

    def _outline(self, module: _Module) -> object:
        inner = tuple((name, self._outline(child)) for name, child in module.children.items())
        return frozenset(map(self._look, module.own)), inner


def _absorb(module: _Module, other: _Module) -> None:
    module.own += other.own
    for name, child in module.children.items():
        _absorb(child, other.children[name])


def _extreme(pick: Callable[[list[float]], float], values: Sequence[float]) -> float:
    return pick([value for value in values if not math.isnan(value)] or [math.nan])
