"""Hold what a report on two runs has besides its findings."""

import dataclasses
from collections.abc import Mapping

#: The columns of the heat map, in the order of a step.
STAGES = ("weights", "forward", "backward", "step", "update")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The headline of a comparison of two runs, and the errors that it measured."""

    summary: str  # the headline; empty if nothing could be compared
    #: By stage, and for the gradients of the "first step": the largest error, and its tolerance.
    largest: Mapping[str, tuple[float, float]]
    #: By stage and module, the largest error as a multiple of its tolerance.
    errors: Mapping[str, Mapping[str, float]]

    def by_module(self) -> dict[str, list[float]]:
        """Return each module's error at each stage, or NaN where it has none."""
        modules = dict.fromkeys(
            name for stage in ("forward", *STAGES) for name in self.errors.get(stage, ())
        )
        return {
            name: [self.errors.get(stage, {}).get(name, float("nan")) for stage in STAGES]
            for name in modules
        }
