"""Lay a run's history out for the page: two curves, and a heat map of modules against steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gradwalk._debug.report import heat
from gradwalk._debug.report.finding import Finding
from gradwalk._debug.report.history import History

#: The heat map's colours, by the characters that page.js knows them by.
_NO_VALUE, _ZERO, _NOT_FINITE, _SHADES = "_", "0", "!", "abcdefghijkl"
#: The shades cover at most this many powers of ten, up to the largest norm.
_MOST_DECADES = 8


class SvgCurve(NamedTuple):
    """A curve that is laid out in a box of 100 by 100, with y pointing downwards."""

    path: str  # for SVG
    low: float
    high: float
    is_logarithmic: bool
    not_finite: list[float]  # the x of each such point


def position(history: History, step: float) -> float:
    """Return how far along the run a step is, in percent."""
    steps = history.steps
    first = steps[0] - (steps[1] - steps[0] if len(steps) > 2 else 1)
    return round(min(100, max(0, 100 * (step - first - 0.5) / (steps[-1] - first))), 2)


def curve(values: Sequence[float]) -> SvgCurve | None:
    """Lay the values out as a curve, or return None if none of them is finite.

    The scale is logarithmic if no value is negative, and the positive ones span a factor of over
    30.
    """
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return None
    smallest = min((value for value in finite if value > 0), default=0)
    is_logarithmic = min(finite) >= 0 and max(finite) > 30 * smallest > 0
    low = smallest if is_logarithmic else min(finite)
    high = max(finite)

    def height(value: float) -> float:
        if is_logarithmic:
            return math.log(max(value, low) / low) / math.log(high / low)
        return (value - low) / (high - low) if high > low else 0.5

    path, not_finite, pen = [], [], "M"
    for number, value in enumerate(values):
        x = round(100 * (number + 0.5) / len(values), 2)
        if math.isfinite(value):
            path.append(f"{pen}{x} {96 - 92 * height(value):.1f}")
            if pen == "M":
                path.append("h0")  # a line of no length, so that a lone point is drawn
        elif math.isinf(value):
            not_finite.append(x)
        pen = "L" if math.isfinite(value) else "M"
    return SvgCurve("".join(path), low, high, is_logarithmic, not_finite)


class HeatMap:
    """The rows and the colour scale for the heat map of modules' gradient norms."""

    def __init__(self, history: History, findings: Sequence[Finding]) -> None:
        # A module that is frozen or ignored from the start would be red for no fault.
        failing = {finding.name.rpartition(".")[0] for finding in findings if not finding.ok}
        shown = {
            name: own
            for name, own in history.gradient_norms.items()
            if name in failing or any(value > 0 for value in own)
        }
        norms = [value for own in shown.values() for value in own if 0 < value < math.inf]
        self.high = max(norms, default=1)
        self.low = max(min(norms, default=1), self.high / 10**_MOST_DECADES)
        self._decades = max(1, math.log10(self.high / self.low))
        self.rows = heat.rows(shown, self._folding_key)

    def shades(self, values: Sequence[float]) -> str:
        """Return a character for each value, which page.js paints as a colour."""
        return "".join(map(self._shade, values))

    def _shade(self, value: float) -> str:
        """Return the character for one norm, on a logarithmic scale."""
        if not 0 < value < math.inf:
            return {0: _ZERO, math.inf: _NOT_FINITE}.get(value, _NO_VALUE)
        share = math.log10(max(value, self.low) / self.low) / self._decades
        return _SHADES[min(int(share * len(_SHADES)), len(_SHADES) - 1)]

    def _folding_key(self, values: Sequence[float]) -> object:
        """Return a key that is equal for modules that may share a row.

        Their norms are zero or Inf at the same points, and otherwise of a similar magnitude.
        """
        trouble = tuple(number for number, value in enumerate(values) if value in (0, math.inf))
        norms = [value for value in values if 0 < value < math.inf]
        usual = statistics.median(norms) if norms else self.high
        return trouble, int(math.log10(self.high / usual) / 3)


def has_hidden_trouble(row: heat.Row) -> bool:
    """Return whether only some of a row's modules end with a gradient of zero, or of Inf."""
    most, least = row.values[-1], row.least[-1]
    return least == 0 < most or least < most == math.inf
