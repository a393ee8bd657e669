"""Go through two records in the order of the run, to the first place at which they part.

The runs are judged by the gradients that their optimizers get, and by the updates. Right ports
differ before that, through loss scales, late division and fused kernels. So the batch, the forward
pass and the backward pass only serve to place a difference.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math

import numpy as np

from gradwalk._debug.compare import errors, tolerance
from gradwalk._debug.compare.errors import ParameterErrors, largest
from gradwalk._debug.compare.origin import ModuleErrors, parent_of
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import Floats, Mask
from gradwalk._debug.compare.tolerance import Tolerances
from gradwalk._debug.compare.updates import Updates


@dataclasses.dataclass
class Difference:
    stage: str
    row: int  # in the records' steps
    differs: Mask  # by parameter, as is the next
    errors: Floats
    tolerance: float
    module: str | None = None
    ratio: float | None = None
    # What helps to explain it.
    first_seen_in: str | None = None  # the first module whose output differs
    has_spread: bool = False  # the replicas differ among themselves
    is_sum_right: bool = False  # ... and they would be right if they were added up
    is_missing: bool = False  # the candidate has no gradient for any of them
    is_hidden_by_clipping: bool = False
    is_between_steps: bool = False  # the weights are changed outside the optimizer


class Search:
    def __init__(self, pair: Pair, given: float | None) -> None:
        self.pair, self._given = pair, given
        self.precision = tolerance.computed_in(pair)
        both = list(zip(pair.reference.steps, pair.candidate.steps, strict=False))
        is_taken = (not (ours.is_skipped or theirs.is_skipped) for ours, theirs in both)
        self._rows = len(list(itertools.takewhile(bool, is_taken)))
        self.rows_compared = 0
        #: By stage: the largest error of each module, as a multiple of its tolerance.
        self.heat = collections.defaultdict[str, dict[str, float]](dict)
        #: By stage, and for the gradients of the first step alone: the largest error, with its
        #: tolerance.
        self.largest: dict[str, tuple[float, float]] = {}
        self.unread: dict[str, Mask] = {}  # by stage
        self.in_doubt: Mask | None = None  # at the step after those that were compared
        self.updates: Updates | None = None
        self.difference = self._at_start() or self._at_steps()

    def _at_start(self) -> Difference | None:
        weights = ParameterErrors(*self.pair.parameter_cells("weights", 0), self.pair.sizes, False)
        found, allowed = weights.of(), self._or_given(tolerance.of_weights(self.pair))
        self._note("weights", found, allowed)
        if not (differs := found > allowed).any():
            return None
        has_spread = bool((weights.spreads() > allowed)[differs].all())
        return Difference(
            "weights", 0, differs, found, float(allowed[differs].max()), has_spread=has_spread
        )

    def _at_steps(self) -> Difference | None:
        drift = None
        for row in range(self._rows):
            modules = ModuleErrors(self.pair, row)
            forward = largest(modules.outputs) if np.isfinite(modules.outputs).any() else None
            allowed = tolerance.at_step(self.pair, row, self.precision, forward, drift)
            if self._given is not None:
                allowed = Tolerances.given(self._given, len(self.pair.names))
            step = _StepComparison(self.pair, row, modules, allowed)
            difference = step.difference()
            if difference is None and (step.found > allowed.gradients).any():
                self.in_doubt = step.found > allowed.gradients
                return None
            self._note_step(step, difference)
            if difference := difference or self._in_update(step):
                return difference
            self.rows_compared += 1
            drift = max(largest(step.found), drift or 0)
        return None

    def _in_update(self, step: _StepComparison) -> Difference | None:
        if not all(
            own.steps[step.row].has_optimizer for own in (self.pair.reference, self.pair.candidate)
        ):
            return None
        self.updates = self.updates or Updates(self.pair, self._rows)
        found, allowed = self.updates.errors(step.row, step.found, step.gradients.has_signal)
        allowed = self._or_given(allowed)
        self._note("update", found, allowed)
        if (found > allowed).any():
            differs = tolerance.affected(found, allowed, float(allowed.min()) / 20)
            return Difference("update", step.row, differs, found, float(allowed[differs].max()))
        if (differs := self.updates.changed_in_one_run(step.row)).any():
            return Difference(
                "update", step.row, differs, np.where(differs, np.inf, 0), 0, is_between_steps=True
            )
        return None

    def _or_given(self, own: Floats) -> Floats:
        return own if self._given is None else np.full(len(own), self._given)

    def _note_step(self, step: _StepComparison, difference: Difference | None) -> None:
        modules, allowed = step.modules, step.allowed
        self._note("step", step.found, allowed.gradients)
        if step.row == 0:
            self._note_largest("first step", step.found, allowed.gradients)
        self._add_heat("forward", modules.names, modules.outputs / allowed.outputs)
        self._add_heat(
            "backward", modules.names, modules.output_gradients / allowed.gradients.max()
        )
        if difference and difference.stage in ("batch", "forward", "backward"):
            owners = list(map(parent_of, self.pair.names))
            self._add_heat("backward", owners, step.backward.of() / allowed.gradients)

    def _note(self, stage: str, found: Floats, allowed: Floats) -> None:
        self.unread[stage] = self.unread.get(stage, False) | np.isnan(found)
        multiples = found / allowed
        self._add_heat(stage, list(map(parent_of, self.pair.names)), multiples)
        self._note_largest(stage, found, allowed)

    def _note_largest(self, key: str, found: Floats, allowed: Floats) -> None:
        if not np.isnan(found).all():
            worst = int(np.nanargmax(found))
            own = float(found[worst]), float(allowed[worst])
            self.largest[key] = max(own, self.largest.get(key, own))

    def _add_heat(self, stage: str, modules: list[str], multiples: Floats) -> None:
        heat = self.heat[stage]
        for module, multiple in zip(modules, multiples.tolist(), strict=True):
            if not math.isnan(multiple):
                heat[module] = max(heat.get(module, 0), multiple)


class _StepComparison:
    """The gradients of one step."""

    def __init__(self, pair: Pair, row: int, modules: ModuleErrors, allowed: Tolerances) -> None:
        self.pair, self.row, self.modules, self.allowed = pair, row, modules, allowed
        self.gradients = ParameterErrors(*pair.parameter_cells("gradients", row), pair.sizes, True)
        self.backward = ParameterErrors(*pair.parameter_cells("backward", row), pair.sizes, False)
        self.found = self.gradients.of()

    def difference(self) -> Difference | None:
        found, allowed = self.found, self.allowed
        is_sure = bool((found > np.maximum(allowed.gradients, allowed.doubt)).any())
        # What a kink might explain is a fault after all if the forward passes differ too.
        if (found > allowed.smooth).any():
            differs = tolerance.affected(found, allowed.smooth, allowed.noise)
            early = Difference("batch", self.row, differs, found, allowed.smooth)
            if self._has_other_batch():
                return early
            if (is_sure or not allowed.doubt) and (in_forward := self._in_forward(early)):
                return in_forward
        if is_sure:
            return self._placed(tolerance.affected(found, allowed.gradients, allowed.noise))
        # One factor over all the tensors is measured far more exactly than any one of them.
        factor = self.gradients.factor()
        if factor and abs(factor - 1) > max(allowed.factor, 2 * self._usual_error(factor)):
            return self._placed(self.gradients.has_signal, allowed.factor)
        return self._hidden_by_clipping()

    def _usual_error(self, factor: float) -> float:
        return float(np.median(self.gradients.of(factor)[self.gradients.has_signal]))

    def _has_other_batch(self) -> bool:
        """Arguments go by their shapes, since one run may pass by name what the other does not."""
        ours, theirs = (
            own.tables["batch"][self.row] for own in (self.pair.reference, self.pair.candidate)
        )
        found = errors.of_values(ours[:, None], theirs[None, :])
        limit = min(self.allowed.outputs, tolerance.computed_in(self.pair).outputs)
        is_comparable, agrees = ~np.isnan(found), found <= limit
        # Either run may have more arguments, such as a mask that the other makes for itself.
        is_unmatched = [is_comparable.any(axis) & ~agrees.any(axis) for axis in (1, 0)]
        return bool(is_comparable[np.ix_(*is_unmatched)].any())

    def _in_forward(self, early: Difference) -> Difference | None:
        modules, limit = self.modules, self.allowed.outputs
        if not (differing := modules.differing_outputs(limit)):
            return None
        born = modules.of_forward(differing, limit)
        module = None if born is None else modules.names[born] or None
        return dataclasses.replace(
            early, stage="forward", module=module, first_seen_in=modules.names[differing[0]]
        )

    def _placed(self, differs: Mask, limit: float | None = None) -> Difference:
        """Tell whether these gradients were wrong when backward left them, or became so later."""
        gradients, allowed = self.gradients, self.allowed
        ratio = self._common_factor(gradients, differs)
        limit = limit or float(allowed.gradients[differs].min())
        found = Difference("step", self.row, differs, self.found, limit, ratio=ratio)
        has_spread = gradients.spreads() > allowed.gradients
        found.has_spread = bool(has_spread[differs].any())
        if found.has_spread:
            added_up = gradients.of(1 / max(1, int(gradients.copies[differs].max())), False)
            found.is_sum_right = bool((added_up <= allowed.gradients)[differs].all())
        found.is_missing = not gradients.candidate_norms[differs].any()
        if self._is_wrong_after_backward(found, has_spread):
            found.stage = "backward"
            if not differs[gradients.has_signal].all():
                self._find_module(found)
        return found

    def _find_module(self, found: Difference) -> None:
        """Name the module at fault. That also tells which parameters its fault can have reached."""
        is_over = self.found > found.tolerance
        names = list(itertools.compress(self.pair.names, is_over))
        if not (names and (module := self.modules.of_backward(names, self.allowed.smooth))):
            return
        found.module = module
        is_before = self.modules.are_used_before_end_of(module, self.pair.names)
        noise = max(largest(self.found[~is_before]), tolerance.precision_of("float32").noise)
        if noise * tolerance.CLEAR_GAP < self.allowed.smooth:
            found.differs = is_over | (is_before & (self.found > noise * tolerance.CLEAR_GAP))

    def _is_wrong_after_backward(self, found: Difference, has_spread: Mask) -> bool:
        backward, limits = self.backward, self.allowed.gradients
        if not all(
            own.steps[self.row].has_optimizer for own in (self.pair.reference, self.pair.candidate)
        ):
            return True
        if found.is_missing and not backward.candidate_norms[found.differs].any():
            return True
        if not backward.is_known[found.differs].any():  # as under ZeRO
            return largest(self.modules.output_gradients) > float(limits.max())
        # Replicas that the program adds up by hand, after backward, are right to differ until then.
        is_reduced_later = (backward.spreads() > limits) & ~has_spread
        counts = (
            is_reduced_later if is_reduced_later[backward.has_signal].all() else ~is_reduced_later
        )
        factor = backward.factor(counts) or 1
        if (backward.of(factor, has_spread) > limits)[counts].any() or (
            found.ratio
            and not found.differs[backward.has_signal].all()
            and self._is_near(backward.factor(found.differs), found.ratio)
        ):
            return True
        # They differ by one factor at most, which a right port may yet divide out.
        if self._is_near(factor, 1):
            return False
        if self._is_near(factor, self._factor_at_clipping()):
            found.ratio = factor
        return self._is_near(factor, found.ratio)

    def _hidden_by_clipping(self) -> Difference | None:
        """Clipping takes a wrong factor out again, but only while both runs are clipped."""
        factor = self._factor_at_clipping()
        limit = max(self.allowed.factor, 2 * largest(self.found))
        if factor is None or abs(factor - 1) <= limit:
            return None
        if not self._is_near(self.backward.factor(), factor):
            return None
        differs, found = self.backward.has_signal, self.backward.of(with_spread=False)
        return Difference(
            "backward", self.row, differs, found, limit, ratio=factor, is_hidden_by_clipping=True
        )

    def _factor_at_clipping(self) -> float | None:
        ours, theirs = (
            own.steps[self.row].clipped for own in (self.pair.reference, self.pair.candidate)
        )
        return theirs / ours if ours and theirs and math.isfinite(theirs / ours) else None

    def _common_factor(self, gradients: ParameterErrors, among: Mask) -> float | None:
        factor = gradients.factor(among)
        fits = factor and (gradients.of(factor) <= self.allowed.gradients)[among].all()
        return factor if fits else None

    def _is_near(self, factor: float | None, other: float | None) -> bool:
        return bool(
            factor and other and math.isclose(factor, other, rel_tol=2 * self.allowed.factor)
        )
