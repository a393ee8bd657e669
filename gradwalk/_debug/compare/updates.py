"""Check that the candidate's optimizer does what the reference's would with the same gradients.

Adam turns the rounding error of a tiny gradient into a full step, so two correct runs have
different updates. The reference's optimizer is therefore replayed on the sampled elements, with the
candidate's gradients.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gradwalk._debug.compare import errors, tolerance
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import WIDTH, Floats, Mask

#: torch's optimizers that treat each element by itself. No other class is ever looked up.
_ELEMENTWISE = "SGD Adam AdamW NAdam RAdam Adamax RMSprop Adagrad Adadelta Rprop ASGD"
_KINDS: dict[str, Any] = {name: getattr(torch.optim, name) for name in _ELEMENTWISE.split()}
#: These settings choose an optimizer's kernel, and do not change its result.
KERNEL_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
#: For an optimizer that cannot be replayed, the two runs' updates are compared directly. These are
#: the least tolerance, the tolerance as a multiple of the gradient's error, and the most that is
#: still of use.
_DIRECT, _DIRECT_FOR_EACH_OF_GRADIENT, _MOST_DIRECT = 0.05, 5, 0.5
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


class Samples(NamedTuple):
    """The sampled elements of one run. Arrays are indexed by step, and then by parameter."""

    before: Floats
    applied: Floats
    after: Floats
    spread: Floats  # of the replicas after the step
    optimizers: NDArray[np.int32]  # 0 where no gradient was applied
    is_stepped: Mask
    is_known: Mask
    rounding: Floats  # the relative size of the last bit, for each parameter

    def beyond_rounding(self, row: int, expected: Floats) -> Floats:
        """Return how far each sampled element is from where an update should have taken it."""
        last_bit = self.rounding[:, None] * np.maximum(abs(self.before[row]), abs(self.after[row]))
        distances = abs(self.after[row] - self.before[row] - expected)
        return np.maximum(distances - 2 * last_bit, 0)  # type: ignore[no-any-return]


def _samples(pair: Pair, side: int, steps: int) -> Samples:
    """Gather the samples of the first steps. `side` is 0 for the reference, 1 for the candidate."""
    before, applied, after = (
        np.stack([pair.parameter_cells(table, row)[side] for row in range(steps)])
        for table in ("before", "applied", "after")
    )
    is_stepped = before["share"] != 0
    is_known = errors.is_whole(before) & errors.is_whole(applied) & errors.is_whole(after)
    # The optimizer may step a float32 master copy of a 16-bit weight. The low bits show that.
    is_wide = (after["values"].view(np.uint32) & 0x1FFF).any((0, 2))
    bits = [_SIGNIFICANT_BITS.get(each.dtype, 24) for each in (pair.parameters, pair.others)[side]]
    rounding = 2.0 ** (1 - np.where(is_wide, 24, bits))
    return Samples(
        before["values"].astype(np.float64),
        applied["values"].astype(np.float64),
        after["values"].astype(np.float64),
        after["spread"].astype(np.float64),
        applied["optimizer"],
        is_stepped,
        is_known | ~is_stepped,
        rounding,
    )


class Updates:
    """Compares the updates that the two runs make to their weights."""

    def __init__(self, pair: Pair, steps: int) -> None:
        self._reference, self._candidate = _samples(pair, 0, steps), _samples(pair, 1, steps)
        self._settings = pair.reference.optimizers, pair.candidate.optimizers
        coarse = np.maximum(self._reference.rounding, self._candidate.rounding) > 2.0**-20
        narrow, wide = (tolerance.precision_of(name).updates for name in ("bfloat16", "float32"))
        self._tolerances = np.where(coarse, narrow, wide)
        own, self._expected = self._replayed()
        #: The replay counts only as far as it gives what the reference's own optimizer gave.
        is_faithful = [
            errors.norms(self._reference.beyond_rounding(row, own[row]))
            <= self._tolerances * errors.norms(own[row])
            for row in range(steps)
        ]
        self._is_replayed = np.logical_and.accumulate(is_faithful)

    def errors(self, row: int, of_gradients: Floats, has_signal: Mask) -> tuple[Floats, Floats]:
        """Return the relative error of each parameter's update at a step, and its tolerance.

        The update is compared with the replayed one where that can be trusted, and otherwise
        directly, and more loosely, with the reference's.
        """
        ours, theirs = self._reference, self._candidate
        expected = self._expected[row]
        distances = np.hypot(
            errors.norms(theirs.beyond_rounding(row, expected)), theirs.spread[row]
        )
        replayed = distances / np.maximum(errors.norms(expected), 1e-30)

        # A few elements may rightly have moved the other way, so the direct error is a median.
        own = ours.after[row] - ours.before[row]
        slack = 2 * ours.rounding[:, None] * abs(ours.before[row])
        distances = np.maximum(theirs.beyond_rounding(row, own) - slack, 0)
        usual = np.maximum(errors.norms(own) / np.sqrt(WIDTH), 1e-30)
        direct = np.where(has_signal, np.median(distances, axis=-1) / usual, 0)
        loose = np.maximum(_DIRECT, _DIRECT_FOR_EACH_OF_GRADIENT * np.nan_to_num(of_gradients))
        direct[has_signal & (loose > _MOST_DIRECT)] = np.nan

        found = np.where(self._is_replayed[row], replayed, direct)
        is_ours_finite = np.isfinite(ours.after[row]).all(-1)
        is_theirs_finite = np.isfinite(theirs.after[row]).all(-1)
        found[is_ours_finite & ~is_theirs_finite] = np.inf
        found[~(ours.is_known[row] & theirs.is_known[row])] = np.nan
        return found, np.where(self._is_replayed[row], self._tolerances, loose)

    def are_all_replayed(self, row: int) -> bool:
        """Return whether the replay can be trusted for every parameter, up to this step."""
        return bool(self._is_replayed[row].all())

    def changed_in_one_run(self, row: int) -> Mask:
        """Return which weights only one of the programs changes between this step and the next."""
        changes = []
        for own in (self._reference, self._candidate):
            if row + 1 == len(own.before):
                return np.zeros(len(own.rounding), bool)
            is_seen = (own.is_stepped & own.is_known)[row : row + 2].all(0)
            distances = errors.norms(own.before[row + 1] - own.after[row])
            usual = errors.norms(own.after[row] - own.before[row])
            changes.append(np.where(is_seen, distances / np.maximum(usual, 1e-30), np.nan))
        return (np.minimum(*changes) == 0) & (np.maximum(*changes) > _DIRECT)  # type: ignore[no-any-return]

    def settings(self, row: int, parameter: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Return each run's optimizer settings for a parameter at a step, the reference's first.

        They are empty for a run that applied no gradient to it.
        """
        ours = [{}, *self._settings[0]][self._reference.optimizers[row, parameter]]
        return ours, [{}, *self._settings[1]][self._candidate.optimizers[row, parameter]]

    def _replayed(self) -> tuple[Floats, Floats]:
        """Return the updates that the reference's optimizers make of each run's gradients."""
        runs = (self._reference, self._candidate)
        before = np.stack([run.before for run in runs], 1)
        applied = np.stack([run.applied for run in runs], 1)
        updates = np.full(before.shape, np.nan)
        # Parameters that have the same settings at every step are replayed together.
        alike = collections.defaultdict[tuple[int, ...], list[int]](list)
        for parameter, numbers in enumerate(self._reference.optimizers.T.tolist()):
            alike[tuple(numbers)].append(parameter)
        for schedule, own in alike.items():
            settings = [self._settings[0][number - 1] if number else None for number in schedule]
            # The settings come from a file, and torch may refuse them in any way.
            with contextlib.suppress(Exception):
                updates[:, :, own] = _replay(settings, before[:, :, own], applied[:, :, own])
        return updates[:, 0], updates[:, 1]


def _replay(
    settings: Sequence[Mapping[str, Any] | None], before: Floats, applied: Floats
) -> Floats:
    """Run an optimizer on samples, and return each step's update: zero where it has no settings."""
    weight = torch.zeros(before.shape[1:], dtype=torch.float64, device="cpu")
    updates = np.zeros(before.shape)
    optimizer: Any = None
    for row, own in enumerate(settings):
        if own is None:
            continue
        kind = _class_for(own)
        accepted = inspect.signature(kind).parameters.keys() - KERNEL_SETTINGS
        given = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in own.items()
            if key in accepted
        }
        if optimizer is None:
            optimizer = kind([weight], **given)
        optimizer.param_groups[0].update(given)
        weight.copy_(torch.from_numpy(before[row]))
        weight.grad = torch.from_numpy(applied[row].copy())
        optimizer.step()
        updates[row] = weight.numpy() - before[row]
    return updates


def _class_for(settings: Mapping[str, Any]) -> Any:
    """Return the torch optimizer with which to replay these settings, or raise a KeyError.

    Another library's optimizer with Adam's settings is tried as AdamW, which most of them are.
    """
    name = settings["class"].rpartition(".")[2]
    if name not in _KINDS and "betas" in settings:
        return _KINDS["AdamW"]
    return _KINDS[name]
