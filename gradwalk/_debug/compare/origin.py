"""Find the module in which a difference was born: it is given the same, and returns another."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from gradwalk._debug.compare import errors
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import Floats, Mask, RecordedModule


def is_inside(name: str, module: str) -> bool:
    """The module "" is the whole model."""
    return name != module and (not module or name.startswith(f"{module}."))


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


class ModuleErrors:
    """The errors at the edges of each module that has run in both, at one step."""

    def __init__(self, pair: Pair, row: int) -> None:
        # The order of the calls is surest in the run that has fewer ranks.
        side = int(pair.candidate.ranks < pair.reference.ranks)
        self.modules: list[RecordedModule] = [both[side] for both in pair.modules]
        self.names = [ours.name for ours, _ in pair.modules]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._shares_input = [a.shares_input or b.shares_input for a, b in pair.modules]
        self.inputs = errors.of_values(*pair.module_cells("inputs", row))
        self.outputs = errors.of_values(*pair.module_cells("outputs", row))
        ours, theirs = pair.module_cells("output_gradients", row)
        factor = self._factor_at_the_loss(
            ours["values"], theirs["values"], errors.of_gradients(ours, theirs, 1)
        )
        self.output_gradients = errors.of_gradients(ours, theirs, factor)
        self.input_gradients = errors.of_gradients(
            *pair.module_cells("input_gradients", row), factor
        )

    def _factor_at_the_loss(self, ours: Floats, theirs: Floats, found: Floats) -> float:
        """The gradients of activations rightly carry a loss scale, and are not averaged by DDP."""
        known = [n for n in np.flatnonzero(np.isfinite(found)) if ours[n].any()]
        if not known:
            return 1
        last = max(known, key=lambda number: self.modules[number].end)
        own = ours[last].astype(np.float64)
        return float(own @ theirs[last] / (own @ own)) or 1

    def differing_outputs(self, tolerance: float) -> list[int]:
        """Return them in the order in which they were made.

        A module does not count if one around it agrees: a fused kernel may have other parts.
        """
        agreeing = set(itertools.compress(self.names, self.outputs <= tolerance))
        lasting = [
            int(number)
            for number in np.flatnonzero(self.outputs > tolerance)
            if agreeing.isdisjoint(_ancestors(self.names[number]))
        ]
        return sorted(lasting, key=lambda number: self.modules[number].end)

    def of_forward(self, differing: list[int], tolerance: float) -> int | None:
        """Return the first module whose output differs though its input agrees, if it holds the
        first difference of all.
        """
        born = next((number for number in differing if self.inputs[number] <= tolerance), None)
        if (
            born is None
            or born == differing[0]
            or is_inside(self.names[differing[0]], self.names[born])
        ):
            return born
        return None

    def of_backward(self, parameters: Collection[str], tolerance: float) -> str | None:
        """Return the module whose backward is at fault for these parameters, if that is proven."""
        owners = {parent_of(name) for name in parameters}
        is_given_right = self.output_gradients <= tolerance
        # In 16 bits the error grows from layer to layer, so it must also jump.
        jumps = self.input_gradients > np.maximum(tolerance, 3 * self.output_gradients)
        by_name = self._numbers
        suspects = []
        for number in np.flatnonzero(is_given_right & jumps):
            # The gradient of a shared input may have been spoilt by any of its users.
            name = (
                parent_of(self.names[number]) if self._shares_input[number] else self.names[number]
            )
            if name in by_name and is_given_right[by_name[name]]:
                suspects.append(by_name[name])
        if suspects:
            born = self.names[max(suspects, key=lambda number: self.modules[number].start)]
            # A wrong recomputation also spoils the modules that follow, up to its checkpoint's end.
            for name in (born, *reversed(_ancestors(born))):
                if name in by_name and self.are_used_before_end_of(name, parameters).all():
                    return name if is_given_right[by_name[name]] else None
            return None
        [owner, *others] = owners
        return owner if not others and owner in by_name and is_given_right[by_name[owner]] else None

    def are_used_before_end_of(self, module: str, parameters: Collection[str]) -> Mask:
        """A parameter whose module was not seen to run counts as used before."""
        end = self.modules[self._numbers[module]].end
        owners = (self._numbers.get(parent_of(name)) for name in parameters)
        return np.array([own is None or self.modules[own].start < end for own in owners], bool)


def _ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts))]
