"""Compute relative errors between the cells of two records. NaN means "cannot be compared"."""

from __future__ import annotations

import numpy as np

from gradwalk._debug.compare.record import Floats, Mask, Table

#: An error is relative to at least this fraction of the usual norm of a tensor of that size. The
#: gradient of a bias before a normalization is pure rounding, and would otherwise always differ.
_FLOOR = 0.01


def norms(values: Floats) -> Floats:
    """Return the Euclidean norm of each sketch, or of each set of samples."""
    return np.linalg.norm(values, axis=-1)  # type: ignore[no-any-return]


def is_whole(cells: Table) -> Mask:
    """Return which parameter cells cover all of their tensor."""
    return np.abs(cells["share"] - 1) < 1e-4  # type: ignore[no-any-return]


class ParameterErrors:
    """Compares one table of parameter cells between the two records, at one step.

    With `absent_is_zero`, a tensor that a run does not have counts as zeros, and not as unknown.
    """

    def __init__(
        self, reference: Table, candidate: Table, sizes: Floats, absent_is_zero: bool
    ) -> None:
        self._reference = reference["values"].astype(np.float64)
        self._candidate = candidate["values"].astype(np.float64)
        self._spreads = (
            reference["spread"].astype(np.float64),
            candidate["spread"].astype(np.float64),
        )
        self.copies = candidate["copies"]
        self.is_known: Mask = np.ones(len(sizes), bool)
        for cells in (reference, candidate):
            self.is_known &= is_whole(cells) | (absent_is_zero & (cells["share"] == 0))
        self.reference_norms, self.candidate_norms = norms(self._reference), norms(self._candidate)
        is_usual = is_whole(reference) & np.isfinite(self.reference_norms)
        squares = np.sum(self.reference_norms[is_usual] ** 2)
        floor = _FLOOR * np.sqrt(squares / max(1, sizes[is_usual].sum()) * sizes)
        self._scale = np.maximum(np.maximum(self.reference_norms, floor), 1e-30)
        #: Which tensors are finite, and large enough to show a factor between the runs.
        self.has_signal: Mask = self.is_known & (self.reference_norms > floor)
        self.has_signal &= np.isfinite(self.reference_norms + self.candidate_norms)

    def of(self, factor: float = 1, with_spread: Mask | bool = True) -> Floats:
        """Return each parameter's relative error, once the candidate is divided by `factor`.

        Where `with_spread` is true, the error is that of the replica farthest from the mean. It is
        Inf if only one run's tensor is finite.
        """
        distances = norms(self._candidate / factor - self._reference)
        spread = np.hypot(self._spreads[0], self._spreads[1] / factor)
        errors = np.hypot(distances, np.where(with_spread, spread, 0)) / self._scale
        is_finite = np.isfinite(self.reference_norms), np.isfinite(self.candidate_norms)
        errors[is_finite[0] != is_finite[1]] = np.inf
        errors[~self.is_known | ~(is_finite[0] | is_finite[1])] = np.nan
        return errors

    def spreads(self) -> Floats:
        """Return how far each parameter's replicas are from their mean, in the worse run."""
        of_candidate = self._spreads[1] / np.maximum(self.candidate_norms, self._scale * _FLOOR)
        return np.maximum(self._spreads[0] / self._scale, of_candidate)

    def factor(self, among: Mask | bool = True) -> float | None:
        """Return the number that best turns the reference's tensors into the candidate's.

        Return None if that is zero, or if none of the chosen tensors is large enough to show it.
        """
        chosen = self.has_signal & among
        if not chosen.any():
            return None
        products = np.sum(self._reference[chosen] * self._candidate[chosen], axis=-1)
        return float(np.median(products / self.reference_norms[chosen] ** 2)) or None


def of_values(reference: Table, candidate: Table) -> Floats:
    """Return the errors of the mean rows of modules' inputs or outputs. The tables broadcast."""
    ours, theirs = (cells["values"] / cells["rows"][..., None] for cells in (reference, candidate))
    # A mean may be near zero, as after a batch norm. The floor is what unrelated rows would give.
    floor = np.sqrt(reference["squares"]) / reference["rows"]
    return _of_module_cells(reference, candidate, ours, theirs, floor)


def of_gradients(reference: Table, candidate: Table, factor: float) -> Floats:
    """Return the errors of the gradients at modules' inputs or outputs, summed over their rows.

    The candidate's are first divided by `factor`.
    """
    ours, theirs = reference["values"].astype(np.float64), candidate["values"].astype(np.float64)
    return _of_module_cells(
        reference, candidate, ours, theirs / factor, np.sqrt(reference["squares"])
    )


def _of_module_cells(
    reference: Table, candidate: Table, ours: Floats, theirs: Floats, floor: Floats
) -> Floats:
    """Return the distances between `ours` and `theirs`, relative to a norm of at least `floor`.

    The error is NaN where the shapes cannot be compared, or where either run has no rows.
    """
    errors = norms(theirs - ours) / np.maximum(np.maximum(norms(ours), floor), 1e-30)
    errors[np.isfinite(norms(ours)) & ~np.isfinite(norms(theirs))] = np.inf
    is_alike = (reference["shapes"] == candidate["shapes"]) & (reference["shapes"] != 0)
    has_run = (reference["rows"] > 0) & (candidate["rows"] > 0)
    return np.where(is_alike & has_run, errors, np.nan)


def largest(errors: Floats) -> float:
    """Return the largest error that is not NaN, or 0 if nothing could be compared."""
    return float(np.max(errors, initial=0, where=~np.isnan(errors)))
