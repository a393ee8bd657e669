"""Decide how far two correct runs may differ by rounding. docs/comparing.md has the table.

A "kink" is a point where an op's derivative jumps, as ReLU's does at zero. Rounding can tip a value
over it, so a gradient that goes through such an op is allowed a larger error.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.record import Floats, Mask

#: By kind, the names of the nodes whose gradient jumps when rounding tips a value over.
ROUGH_NODES = {
    "kink": re.compile(
        "(Relu|LeakyRelu|Prelu|Rrelu|Threshold|Hard|Clamp|Abs|L1Loss|Max|Min|Amax|Amin|AdaptiveMax|"
        "Softshrink|MultiMargin|MultilabelMargin|GridSampler|Round|Floor|Ceil|Sign|"
        "FakeQuantize).*Backward"
    ),
    "choice": re.compile("(Topk|Sort|Kthvalue|Median).*Backward"),  # as a router's
    "opaque": re.compile("(CompiledFunction|CheckpointFunction)Backward"),  # may hide either
}


class Precision(NamedTuple):
    """The relative errors that are allowed at the first step."""

    name: str
    weights: float
    outputs: float
    gradients: float
    behind_kinks: float
    updates: float
    noise: float  # a usual error of a gradient that is right


_FLOAT32 = Precision("float32", 1e-5, 1e-4, 5e-4, 2e-2, 1e-3, 5e-5)
_FLOAT16 = Precision("float16", 2e-3, 5e-3, 2e-2, 0.1, 2e-2, 2e-3)
_BFLOAT16 = Precision("bfloat16", 1e-2, 3e-2, 0.1, 0.25, 5e-2, 1e-2)
_BY_DTYPE = {"float64": _FLOAT32, "float32": _FLOAT32, "float16": _FLOAT16, "bfloat16": _BFLOAT16}
_BY_DTYPE["tfloat32"] = _FLOAT16._replace(name="TF32")

#: After the first step the weights themselves differ, since Adam magnifies rounding.
_LATER, _LATER_BEHIND_KINKS = 2e-2, 0.1
#: An error may grow this many times from one step to the next, without a fault.
_GROWTH = 4
#: With at most this many activations, float32 tips one over a kink in under one run of 200.
_FEW_ACTIVATIONS = 20_000
#: Errors that are this many times apart have different causes.
CLEAR_GAP = 2.5
#: A tolerance above this would pass almost anything.
_MOST = 0.5


def precision_of(*dtypes: str) -> Precision:
    """Return the coarsest precision of the dtypes. Float8 counts as bfloat16, integers as exact."""
    found = (_BY_DTYPE.get(name, _BFLOAT16) for name in dtypes if "float" in name)
    return max(found, key=lambda precision: precision.gradients, default=_FLOAT32)


def of_weights(pair: Pair) -> Floats:
    """Return the tolerance for each starting weight.

    Weights of the same dtype should be equal. Otherwise, one run has rounded the other's.
    """
    dtypes = ((a.dtype, b.dtype) for a, b in zip(pair.parameters, pair.others, strict=True))
    precisions = [_FLOAT32 if a == b else precision_of(a, b) for a, b in dtypes]
    return np.array([precision.weights for precision in precisions])


def computed_in(pair: Pair) -> Precision:
    """Return the coarsest precision that either run computed in.

    A gradient may also be rounded on its way between the ranks. The low bits of its samples show
    that.
    """
    dtypes = [*pair.reference.dtypes, *pair.candidate.dtypes]
    for own in (pair.reference, pair.candidate):
        samples = own.tables["applied"]["values"][0].ravel()
        samples = samples[np.isfinite(samples) & (samples != 0)]
        if len(np.unique(samples)) >= 64 and not (samples.view(np.uint32) & 0xFFFF).any():
            dtypes.append("bfloat16")
        elif len(np.unique(samples)) >= 64 and not (samples.view(np.uint32) & 0x1FFF).any():
            dtypes.append("float16")
    return precision_of(*dtypes)


class Tolerances(NamedTuple):
    """The relative errors that are allowed at one step."""

    outputs: float
    smooth: float  # for a gradient that goes through no kink
    gradients: Floats  # for each parameter
    #: An error up to this is no proof of a fault, though it is too large to vouch for.
    doubt: float
    factor: float  # how far a factor that all gradients share may be from 1
    noise: float

    @classmethod
    def given(cls, tolerance: float, parameters: int) -> Tolerances:
        """Return tolerances that all equal the one that the user gave, with no room for doubt."""
        return cls(tolerance, tolerance, np.full(parameters, tolerance), 0, tolerance, tolerance)


def at_step(
    pair: Pair, row: int, precision: Precision, forward: float | None, drift: float | None
) -> Tolerances:
    """Return the tolerances for one step.

    `forward` is the largest error of a module's output at this step, or None if that is unknown.
    `drift` is the largest error of a gradient at the earlier steps, or None at the first.
    """
    is_coarse = precision is not _FLOAT32
    smooth, behind_kinks, outputs = precision.gradients, precision.behind_kinks, precision.outputs
    noise, doubt = precision.noise, 0.0
    # If the forward passes round alike, no value is tipped over, and backward has the same inputs.
    alike_limit = _FLOAT32.outputs if is_coarse else 0
    is_forward_alike = forward is not None and forward <= alike_limit
    if is_forward_alike or (not is_coarse and drift is None and _is_small(pair, row)):
        if is_coarse:
            smooth /= 2
        behind_kinks = smooth
    elif is_coarse and _is_behind(pair, "choice").any():
        doubt = 1  # one token that goes to another expert can change that much
    if drift is not None:
        smooth = max(smooth, _LATER, _GROWTH * drift)
        behind_kinks = max(behind_kinks, smooth, 0 if is_forward_alike else _LATER_BEHIND_KINKS)
        outputs, noise = max(outputs, smooth / 4), max(noise, drift)
    if behind_kinks > _MOST:
        doubt = max(doubt, behind_kinks)
    is_rough = _is_behind(pair, "kink") | _is_behind(pair, "choice").any()
    gradients = np.minimum(np.where(is_rough, behind_kinks, smooth), _MOST)
    factor = smooth
    if is_coarse or drift is not None:
        factor = max(_LATER, smooth / 4)
    return Tolerances(outputs, min(smooth, _MOST), gradients, doubt, factor, noise)


def _is_small(pair: Pair, row: int) -> bool:
    """Return whether the modules' outputs, which bound the number of kinks, are known to be few."""
    counts = []
    for run in (pair.reference, pair.candidate):
        hides_ops = any("opaque" in parameter.behind for parameter in run.parameters)
        if not hides_ops:
            counts.append(run.tables["outputs"]["elements"][row].sum())
    return 0 < max(counts, default=0) <= _FEW_ACTIVATIONS


def _is_behind(pair: Pair, kind: str) -> Mask:
    """Return which parameters' gradients go through a kind of op in `ROUGH_NODES`, in either run.

    If a compiled or checkpointed region hides its ops in both runs, it is taken to have kinks.
    """
    answers = []
    for ours, theirs in zip(pair.parameters, pair.others, strict=True):
        is_seen = kind in ours.behind or kind in theirs.behind
        is_hidden = "opaque" in ours.behind and "opaque" in theirs.behind
        answers.append(is_seen or (kind == "kink" and is_hidden))
    return np.array(answers, bool)


def affected(errors: Floats, tolerances: Floats | float, noise: float) -> Mask:
    """Return which parameters differ, given that some exceed their tolerance.

    A fault may fade as backward goes on, and leave some parameters within their tolerance. So the
    line is drawn at the first clear gap above the errors that rounding makes.
    """
    is_over = errors > tolerances
    below = np.maximum(errors[~is_over & ~np.isnan(errors)], noise)
    levels = np.sort([noise, *below])
    [gaps] = np.nonzero(levels[1:] >= CLEAR_GAP * levels[:-1])
    if not len(gaps):
        return is_over
    return is_over | (errors > float(levels[gaps[0]]))
