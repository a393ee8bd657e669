"""Go through two records in the order of the run, and find the first place where they differ.

The runs are judged by the gradients that their optimizers get, and by the updates. A correct port
may differ before that, through loss scales, late division and fused kernels. So the batch, the
forward pass and the backward pass serve only to locate a difference.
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
    """The first place where two runs differ, with the evidence that helps to explain it."""

    stage: str
    row: int  # an index into the records' steps
    differs: Mask  # for each parameter
    errors: Floats  # for each parameter
    tolerance: float
    module: str | None = None
    ratio: float | None = None
    # The remaining fields help to explain the difference.
    first_seen_in: str | None = None  # the first module whose output differs
    has_spread: bool = False  # the replicas differ among themselves
    is_sum_right: bool = False  # ... and they would be right if they were added up
    is_missing: bool = False  # the candidate has no gradient for any of them
    is_partial: bool = False  # other parameters have the right gradient
    is_hidden_by_clipping: bool = False
    is_between_steps: bool = False  # the weights are changed outside the optimizer


class DifferenceSearch:
    """Searches a pair of records when constructed. `difference` is the result, or None.

    `given` is the user's tolerance, if any, which replaces all the computed ones.
    """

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
        #: By stage: the parameters that could not be compared.
        self.unread: dict[str, Mask] = {}
        #: The parameters whose errors rounding may explain, at the step after the last compared.
        self.in_doubt: Mask | None = None
        self.updates: Updates | None = None
        self.difference = self._at_start() or self._at_steps()

    def _at_start(self) -> Difference | None:
        """Return the difference between the starting weights, if there is one."""
        weights = ParameterErrors(*self.pair.parameter_cells("weights", 0), self.pair.sizes, False)
        found, allowed = weights.of(), self._or_given(tolerance.of_weights(self.pair))
        self._note("weights", found, allowed)
        differs = found > allowed
        if not differs.any():
            return None
        has_spread = bool((weights.spreads() > allowed)[differs].all())
        return Difference(
            "weights", 0, differs, found, float(allowed[differs].max()), has_spread=has_spread
        )

    def _at_steps(self) -> Difference | None:
        """Compare each step's gradients and then its update, and return the first difference.

        If an error is too large to pass but rounding may explain it, set `in_doubt` and stop.
        """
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
            if difference is None:
                difference = self._in_update(step)
            if difference is not None:
                return difference
            self.rows_compared += 1
            drift = max(largest(step.found), drift or 0)
        return None

    def _in_update(self, step: _StepComparison) -> Difference | None:
        """Return the difference in a step's update, or in changes made before the next step."""
        if not _both_have_optimizer(self.pair, step.row):
            return None
        self.updates = self.updates or Updates(self.pair, self._rows)
        found, allowed = self.updates.errors(step.row, step.found, step.gradients.has_signal)
        allowed = self._or_given(allowed)
        self._note("update", found, allowed)
        if (found > allowed).any():
            differs = tolerance.affected(found, allowed, float(allowed.min()) / 20)
            return Difference("update", step.row, differs, found, float(allowed[differs].max()))
        differs = self.updates.changed_in_one_run(step.row)
        if differs.any():
            return Difference(
                "update", step.row, differs, np.where(differs, np.inf, 0), 0, is_between_steps=True
            )
        return None

    def _or_given(self, own: Floats) -> Floats:
        """Return these tolerances, or the user's in their place if one was given."""
        return own if self._given is None else np.full(len(own), self._given)

    def _note_step(self, step: _StepComparison, difference: Difference | None) -> None:
        """Add a step's errors to the largest errors and to the heat map."""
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
        """Record the parameters' errors at a stage, and which of them could not be compared."""
        self.unread[stage] = self.unread.get(stage, False) | np.isnan(found)
        multiples = found / allowed
        self._add_heat(stage, list(map(parent_of, self.pair.names)), multiples)
        self._note_largest(stage, found, allowed)

    def _note_largest(self, key: str, found: Floats, allowed: Floats) -> None:
        """Keep the largest error that has been seen under this key, with its tolerance."""
        if not np.isnan(found).all():
            worst = int(np.nanargmax(found))
            own = float(found[worst]), float(allowed[worst])
            self.largest[key] = max(own, self.largest.get(key, own))

    def _add_heat(self, stage: str, modules: list[str], multiples: Floats) -> None:
        """Keep each module's largest error at a stage, as a multiple of its tolerance."""
        heat = self.heat[stage]
        for module, multiple in zip(modules, multiples.tolist(), strict=True):
            if not math.isnan(multiple):
                heat[module] = max(heat.get(module, 0), multiple)


def _both_have_optimizer(pair: Pair, row: int) -> bool:
    """Return whether an optimizer stepped in both runs at this step."""
    return all(run.steps[row].has_optimizer for run in (pair.reference, pair.candidate))


class _StepComparison:
    """Compares the gradients of one step, and locates any difference in them."""

    def __init__(self, pair: Pair, row: int, modules: ModuleErrors, allowed: Tolerances) -> None:
        self.pair, self.row, self.modules, self.allowed = pair, row, modules, allowed
        self.gradients = ParameterErrors(*pair.parameter_cells("gradients", row), pair.sizes, True)
        self.backward = ParameterErrors(*pair.parameter_cells("backward", row), pair.sizes, False)
        self.found = self.gradients.of()

    def difference(self) -> Difference | None:
        """Return the difference in the gradients, at the earliest stage that shows it, or None."""
        found, allowed = self.found, self.allowed
        is_sure = bool((found > np.maximum(allowed.gradients, allowed.doubt)).any())
        # A kink, such as ReLU's, excuses a larger error only if the batches and the outputs agree.
        if (found > allowed.smooth).any():
            differs = tolerance.affected(found, allowed.smooth, allowed.noise)
            early = Difference("batch", self.row, differs, found, allowed.smooth)
            if self._has_other_batch():
                return early
            if is_sure or not allowed.doubt:
                in_forward = self._in_forward(early)
                if in_forward is not None:
                    return in_forward
        if is_sure:
            return self._placed(tolerance.affected(found, allowed.gradients, allowed.noise))
        # One factor over all the tensors is measured far more exactly than any one of them.
        factor = self.gradients.factor()
        if factor and abs(factor - 1) > max(allowed.factor, 2 * self._usual_error(factor)):
            return self._placed(self.gradients.has_signal, allowed.factor)
        return self._hidden_by_clipping()

    def _usual_error(self, factor: float) -> float:
        """Return the median error that is left once the candidate is divided by `factor`."""
        return float(np.median(self.gradients.of(factor)[self.gradients.has_signal]))

    def _has_other_batch(self) -> bool:
        """Return whether the two runs gave their models different data at this step.

        Arguments are matched by shape, since one run may pass by keyword what the other does not.
        """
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
        """Return the difference as one of the forward pass, or None if the outputs agree."""
        modules, limit = self.modules, self.allowed.outputs
        differing = modules.differing_outputs(limit)
        if not differing:
            return None
        origin = modules.of_forward(differing, limit)
        module = None
        if origin is not None and modules.names[origin]:  # "" would be the whole model
            module = modules.names[origin]
        return dataclasses.replace(
            early, stage="forward", module=module, first_seen_in=modules.names[differing[0]]
        )

    def _placed(self, differs: Mask, limit: float | None = None) -> Difference:
        """Return the difference for these gradients, with the stage at which they went wrong.

        That is "backward" if they were wrong when backward ended, and "step" if they became so
        later.
        """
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
            self._undo_clipping(found, has_spread)
            found.is_partial = not found.differs[gradients.has_signal].all()
            if found.is_partial:
                self._find_module(found)
        return found

    def _undo_clipping(self, found: Difference, has_spread: Mask) -> None:
        """Narrow a fault of backward down to the gradients that were wrong before clipping.

        One wrong gradient changes the total norm, and clipping then scales all the others.
        """
        limits, views = self.allowed.gradients, []
        is_reduced_later = (self.backward.spreads() > limits) & ~has_spread
        if self.backward.is_known[self.gradients.has_signal].all() and not is_reduced_later.any():
            views.append((self.backward, 1.0))
        ours, theirs = (
            own.steps[self.row].clipped for own in (self.pair.reference, self.pair.candidate)
        )
        if ours and theirs and math.isfinite(ours + theirs):
            views.append((self.gradients, max(1, ours) / max(1, theirs)))
        for table, factor in views:
            before = table.of(factor)
            if not (before > limits).any():
                continue
            differs = tolerance.affected(before, limits, self.allowed.noise)
            if (found.differs & ~differs & table.has_signal & (before <= limits)).any():
                ratio = self._common_factor(table, differs)
                found.differs, found.errors = differs, before
                found.ratio = ratio / factor if ratio else None
                found.is_missing = not table.candidate_norms[differs].any()
                return

    def _find_module(self, found: Difference) -> None:
        """Set `found.module` to the module at fault, if that can be proven.

        The module also tells which parameters the fault can have reached, so update
        `found.differs`.
        """
        is_over = found.errors > found.tolerance
        names = list(itertools.compress(self.pair.names, is_over))
        if not names:
            return
        module = self.modules.of_backward(names, self.allowed.smooth)
        if not module:
            return
        found.module = module
        is_before = self.modules.are_used_before_end_of(module, self.pair.names)
        noise = max(largest(found.errors[~is_before]), tolerance.precision_of("float32").noise)
        if noise * tolerance.CLEAR_GAP < self.allowed.smooth:
            found.differs = is_over | (is_before & (found.errors > noise * tolerance.CLEAR_GAP))

    def _is_wrong_after_backward(self, found: Difference, has_spread: Mask) -> bool:
        """Return whether the gradients already differed when backward ended.

        This also sets `found.ratio` if clipping saw the same factor that backward left.
        """
        backward, limits = self.backward, self.allowed.gradients
        if not _both_have_optimizer(self.pair, self.row):
            return True
        if found.is_missing and not backward.candidate_norms[found.differs].any():
            return True
        if not backward.is_known[found.differs].any():  # as under ZeRO
            return largest(self.modules.output_gradients) > float(limits.max())
        # Replicas that the program adds up by hand, after backward, are right to differ until then.
        is_reduced_later = (backward.spreads() > limits) & ~has_spread
        counts = ~is_reduced_later
        if is_reduced_later[backward.has_signal].all():
            counts = is_reduced_later
        factor = backward.factor(counts) or 1
        if (backward.of(factor, has_spread) > limits)[counts].any():
            return True
        # Only some gradients are off by the ratio, and backward had already left them so.
        if (
            found.ratio
            and not found.differs[backward.has_signal].all()
            and self._is_near(backward.factor(found.differs), found.ratio)
        ):
            return True
        # After backward they differ by at most one factor, which a correct port may yet divide out.
        if self._is_near(factor, 1):
            return False
        if self._is_near(factor, self._factor_at_clipping()):
            found.ratio = factor
        return self._is_near(factor, found.ratio)

    def _hidden_by_clipping(self) -> Difference | None:
        """Return the difference if backward left a wrong factor that clipping then removed.

        It is still a fault, since clipping removes the factor only while both runs are clipped.
        """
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
        """Return the candidate's `clipped` over the reference's, or None unless both clip."""
        ours, theirs = (
            own.steps[self.row].clipped for own in (self.pair.reference, self.pair.candidate)
        )
        if not (ours and theirs):
            return None
        factor = theirs / ours
        return factor if math.isfinite(factor) else None

    def _common_factor(self, gradients: ParameterErrors, among: Mask) -> float | None:
        """Return the one factor that explains the errors of all these gradients, or None."""
        factor = gradients.factor(among)
        if factor and (gradients.of(factor) <= self.allowed.gradients)[among].all():
            return factor
        return None

    def _is_near(self, factor: float | None, other: float | None) -> bool:
        """Return whether two factors are both known, and equal within the tolerance."""
        if not (factor and other):
            return False
        return math.isclose(factor, other, rel_tol=2 * self.allowed.factor)
