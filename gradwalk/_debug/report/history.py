"""Hold the loss and the gradients' norms over the steps of a run."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterable

#: The norm before a finding is the median of up to this many points.
_POINTS_BEFORE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """The loss and the gradients' norms over a run, as lists of equal length.

    There are at most 256 points. A point holds the largest value of the steps since the previous
    point, so that no spike is lost. It is `inf` where a value was not finite, and `nan` where there
    was none.
    """

    steps: list[int]  # the last step of each point
    loss: list[float]
    gradient_norm: list[float]  # of all the parameters together
    gradient_norms: dict[str, list[float]]  # by the name of each module that owns parameters

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and repr(vars(self)) == repr(vars(other))  # NaN included

    def __repr__(self) -> str:
        return (
            f"<gradwalk history of {self.steps[-1]:,} steps and {len(self.gradient_norms):,} "
            "modules>"
        )

    def norm_around(self, step: int, parameters: Iterable[str]) -> tuple[float, float] | None:
        """Return the gradient norm of these parameters' modules before a step, and at the end.

        With no parameters, use the norm of the whole gradient. Return None if no norm is known from
        before the step, or none from that step on.
        """
        owners = {name.rpartition(".")[0] for name in parameters} & self.gradient_norms.keys()
        series = [self.gradient_norms[name] for name in owners]
        if not series:
            series = [self.gradient_norm]
        norms = (math.hypot(*at_point) for at_point in zip(*series, strict=True))
        points = zip(self.steps, norms, strict=True)
        known = [(last_step, norm) for last_step, norm in points if not math.isnan(norm)]
        before = [norm for last_step, norm in known if last_step < step][-_POINTS_BEFORE:]
        if not before or known[-1][0] < step:
            return None
        return statistics.median(before), known[-1][1]


def rounded(values: Iterable[float]) -> list[float]:
    """Round the values to the digits that a float32 has, which keeps the JSON short."""
    return [float(f"{value:.7g}") for value in values]
