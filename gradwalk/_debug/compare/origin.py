"""Find the module where a difference begins: its input agrees in both runs, but not its output."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from gradwalk._debug.compare import errors
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import Floats, Mask, RecordedModule


def is_inside(name: str, module: str) -> bool:
    """Return whether `name` lies strictly inside a module. The module "" is the whole model."""
    return name != module and (not module or name.startswith(f"{module}."))


def parent_of(name: str) -> str:
    """Return the name of the module that directly contains a parameter or a module."""
    return name.rpartition(".")[0]


class ModuleErrors:
    """The relative errors of modules' inputs, outputs and their gradients, at one step.

    Each array has an element for each module that ran in both runs.
    """

    def __init__(self, pair: Pair, row: int) -> None:
        # The order of the calls is most reliable in the run that has fewer ranks.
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
        """Return the factor between the runs' gradients at the output that is nearest the loss.

        This factor is no fault: the gradients of activations carry any loss scale, and DDP does not
        average them.
        """
        known = [n for n in np.flatnonzero(np.isfinite(found)) if ours[n].any()]
        if not known:
            return 1
        last = max(known, key=lambda number: self.modules[number].end)
        own = ours[last].astype(np.float64)
        return float(own @ theirs[last] / (own @ own)) or 1

    def differing_outputs(self, tolerance: float) -> list[int]:
        """Return the numbers of the modules whose outputs differ, in the order that they returned.

        A module does not count if an enclosing one agrees, since a fused kernel may split the same
        work among other submodules.
        """
        agreeing = set(itertools.compress(self.names, self.outputs <= tolerance))
        lasting = [
            int(number)
            for number in np.flatnonzero(self.outputs > tolerance)
            if agreeing.isdisjoint(_ancestors(self.names[number]))
        ]
        return sorted(lasting, key=lambda number: self.modules[number].end)

    def of_forward(self, differing: list[int], tolerance: float) -> int | None:
        """Return the number of the first module whose output differs though its input agrees.

        Return None unless that module is, or contains, the first whose output differs.
        """
        origin = next((number for number in differing if self.inputs[number] <= tolerance), None)
        if origin is None:
            return None
        first = differing[0]
        if origin == first or is_inside(self.names[first], self.names[origin]):
            return origin
        return None

    def of_backward(self, parameters: Collection[str], tolerance: float) -> str | None:
        """Return the module whose backward made these parameters differ, or None without proof."""
        owners = {parent_of(name) for name in parameters}
        receives_right_gradient = self.output_gradients <= tolerance
        # In 16 bits the error grows from layer to layer anyway, so it must jump at the module.
        jumps = self.input_gradients > np.maximum(tolerance, 3 * self.output_gradients)
        by_name = self._numbers
        suspects = []
        for number in np.flatnonzero(receives_right_gradient & jumps):
            name = self.names[number]
            if self._shares_input[number]:
                # Any user of a shared input may have made its gradient wrong, so blame the parent.
                name = parent_of(name)
            if name in by_name and receives_right_gradient[by_name[name]]:
                suspects.append(by_name[name])
        if suspects:
            origin = self.names[max(suspects, key=lambda number: self.modules[number].start)]
            # A wrong recomputation also affects the later modules of its checkpoint, so go outwards
            # to the first module that accounts for all the parameters.
            for name in (origin, *reversed(_ancestors(origin))):
                if name in by_name and self.are_used_before_end_of(name, parameters).all():
                    return name if receives_right_gradient[by_name[name]] else None
            return None
        [owner, *others] = owners
        if not others and owner in by_name and receives_right_gradient[by_name[owner]]:
            return owner
        return None

    def are_used_before_end_of(self, module: str, parameters: Collection[str]) -> Mask:
        """Return which of the parameters were first used before the module's forward returned.

        A parameter whose own module was not seen to run counts as used before.
        """
        end = self.modules[self._numbers[module]].end
        owners = (self._numbers.get(parent_of(name)) for name in parameters)
        return np.array([own is None or self.modules[own].start < end for own in owners], bool)


def _ancestors(name: str) -> list[str]:
    """Return the names of the modules that enclose this one, from the whole model inwards."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts))]
