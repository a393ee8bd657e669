"""Put a difference into words: what it is, what the evidence says that it means, and the fix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from gradwalk._debug.compare.errors import largest
from gradwalk._debug.compare.origin import is_inside
from gradwalk._debug.compare.pair import Pair
from gradwalk._debug.compare.search import Difference, DifferenceSearch
from gradwalk._debug.compare.updates import KERNEL_SETTINGS
from gradwalk._debug.report.names import counted, number

#: Where the runs part, by stage. Each completes "The runs part at step 1, ...".
PLACES = {
    "weights": "in the starting weights",
    "batch": "in the batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "step": "between backward and the optimizer's step",
    "update": "in the update",
}

_FIX_FOR_SOME = (
    "Compare the code and the hooks between these parameters and those whose gradients agree, and "
    "any term of the loss that only these feed."
)


def explained(search: DifferenceSearch, difference: Difference) -> tuple[str, str]:
    """Return the reason for a difference, and its fix."""
    pair = search.pair
    if difference.stage == "weights":
        return _weights(difference)
    if difference.stage == "batch":
        return _batch(pair, difference)
    if difference.stage == "forward":
        return _forward(pair, difference)
    if difference.stage == "update":
        return _update(search, difference)
    return _gradients(pair, difference)


def _size(difference: Difference) -> str:
    """Return words on how large the difference is, to follow a subject such as "these weights"."""
    error = largest(difference.errors[difference.differs])
    if math.isinf(error):
        return "are NaN or Inf in one run only"
    return (
        f"differ by up to {number(error)} of their norm, where {number(difference.tolerance)} is "
        "allowed"
    )


def _weights(difference: Difference) -> tuple[str, str]:
    """Return the reason and the fix for a difference in the starting weights."""
    if difference.has_spread:
        return (
            "The ranks of one run start with different values of these weights, so nothing later "
            "can be compared.",
            "Give every rank the same seed or checkpoint. If these are shards or stages that were "
            "split by hand, give them different names, or leave them out with --ignore.",
        )
    fix = "Load one state_dict into both models, or set the same seed just before each is built."
    if not difference.differs[difference.errors >= 0].all():
        fix += (
            " Since the other weights agree, look for keys that "
            "load_state_dict(strict=False) skips."
        )
    return f"These weights {_size(difference)}, so nothing later can be compared.", fix


def _batch(pair: Pair, difference: Difference) -> tuple[str, str]:
    """Return the reason and the fix for a difference in the data."""
    reason = "The models are given different data, so nothing later can be compared."
    tables = (own.tables["batch"][difference.row] for own in (pair.reference, pair.candidate))
    ours, theirs = (int(table["rows"].max()) for table in tables)
    if ours != theirs:
        reason += (
            f" Over all ranks and micro-batches, the reference has {counted(ours, 'row')} and the "
            f"candidate {theirs:,}."
        )
    fix = (
        "Make each step take the same samples in both runs, in any order: draw them with a seeded "
        "generator of their own, and turn off random augmentation."
    )
    if max(pair.reference.ranks, pair.candidate.ranks) > 1:
        fix += " Check that each rank takes its own part of the batch."
    return reason, fix


def _forward(pair: Pair, difference: Difference) -> tuple[str, str]:
    """Return the reason and the fix for a difference in the forward pass."""
    first = difference.first_seen_in or ""
    if difference.module:
        reason = (
            f"`{difference.module}` is given the same input in both runs, "
            "and returns another output."
        )
        fix = (
            "Compare that module's code, its settings and its buffers, "
            "and any mask that it is given."
        )
    else:
        where = f"`{first}`" if first else "the model"
        reason = f"The weights agree, and the first output to differ is that of {where}."
        fix = "Compare the code that runs before that output is made, and the models' buffers."
    name = difference.module or first
    inner = [both for both in pair.modules if both[0].name == name or is_inside(both[0].name, name)]
    draws = [any(both[side].draws_random for both in inner) for side in (0, 1)]
    has_batch_norm = any(module.mixes_rows for both in inner for module in both)
    if all(draws):
        reason += " It draws random numbers, which differ if the batch is split in another way."
        fix = "Turn dropout off in both runs, by setting its p to 0, and record them again."
    elif any(draws):
        reason += (
            f" It draws random numbers only in the {'reference' if draws[0] else 'candidate'}."
        )
        fix = (
            "Give dropout the same p, and the model the same train() or eval() mode, in both runs."
        )
    elif has_batch_norm and _is_split_differently(pair, difference.row):
        reason += " A batch norm takes its statistics from each micro-batch on each rank by itself."
        fix = (
            "Split the batch alike, use SyncBatchNorm, "
            "or put the norms into eval mode in both runs."
        )
    return reason, fix


def _is_split_differently(pair: Pair, row: int) -> bool:
    """Return whether the runs split a step's batch into different numbers of parts."""
    ours, theirs = (
        own.ranks * own.steps[row].micro_batches for own in (pair.reference, pair.candidate)
    )
    return ours != theirs


def _gradients(pair: Pair, difference: Difference) -> tuple[str, str]:
    """Return the reason and the fix for gradients that go wrong in backward, or before the step."""
    moment = "After backward" if difference.stage == "backward" else "As the optimizer gets them"
    reason = f"{moment}, these gradients {_size(difference)}."
    if difference.ratio:
        reason = f"{moment}, these gradients are {number(difference.ratio)} times the reference's"
        meaning, fix = next(_meanings_of_ratio(pair, difference))
        reason += f"{meaning}."
        if difference.is_hidden_by_clipping:
            reason += " Clipping then hides that, for now."
        return reason, fix
    if _are_tied_differently(pair, difference):
        reason += " They are one tied Parameter in one run, and separate ones in the other."
        return reason, "Tie them again after the call that parts them, such as to_empty()."
    if difference.is_missing:
        reason = f"{moment}, the candidate has no gradient for these, or only zeros."
        return reason, "Run the candidate under `gradwalk run`, which gives the cause and the line."
    if difference.is_sum_right:
        reason += " Each rank has only a part of them, and the sum of the parts is right."
        return reason, "All-reduce them over the ranks before the step."
    if difference.has_spread:
        reason += " The ranks' copies also differ from each other."
        return (
            reason,
            "Average them over the ranks before the step, and clip all ranks by one norm.",
        )
    if difference.module:
        reason += (
            f" The gradient that reaches `{difference.module}` agrees, and what it computes from "
            "that does not."
        )
        fix = (
            "Check that module's backward, and what a checkpoint recomputes for it. `gradwalk run "
            "--verify` may name the line."
        )
        return reason, fix
    if difference.stage == "step":
        fix = "Compare how the two runs clip, unscale and reduce their gradients."
        if pair.candidate.ranks > 1:
            fix += " The norm to clip by is that of the whole gradient, and not of one rank's part."
        return reason, fix
    fix = "Compare the losses: their labels, masks and terms, and the backward of any fused loss."
    if difference.is_partial:
        fix = _FIX_FOR_SOME
    if _is_split_differently(pair, difference.row):
        reason += " The batch is split in another way in the two runs."
        fix = (
            "Divide every term of the loss by its count over the whole batch: a mean of means is "
            f"wrong if the parts hold unequal numbers of tokens. Otherwise, c{fix[1:]}"
        )
    return reason, fix


def _are_tied_differently(pair: Pair, difference: Difference) -> bool:
    """Return whether every differing parameter has more names in one run than in the other."""
    both = itertools.compress(zip(pair.parameters, pair.others, strict=True), difference.differs)
    return all(len(ours.aliases) != len(theirs.aliases) for ours, theirs in both)


def _meanings_of_ratio(pair: Pair, difference: Difference) -> Iterator[tuple[str, str]]:
    """Yield explanations of a constant factor, each with its fix. The caller takes the first.

    Each follows words such as "these gradients are 0.5 times the reference's".
    """
    ratio, row = difference.ratio or 1, difference.row

    def is_about(value: float) -> bool:
        """Return whether the ratio is about `value` or its inverse, and `value` is not 1."""
        return value != 1 and any(
            math.isclose(ratio, each, rel_tol=0.02) for each in (value, 1 / value)
        )

    once = "once too often" if ratio < 1 else "one time too few"
    for own, name in ((pair.candidate, ""), (pair.reference, " in the reference")):
        ranks, parts = own.ranks, max(1, own.steps[row].micro_batches)
        if is_about(ranks) and not difference.differs[np.isfinite(difference.errors)].all():
            yield (
                f", and there are {ranks} ranks{name}",
                "Check the collectives between these parameters and the loss: all_gather and "
                "all_reduce send no gradient back. "
                "torch.distributed.nn.functional has forms that do.",
            )
        if is_about(ranks):
            yield (
                f", and there are {ranks} ranks{name}",
                f"The gradients are divided by the number of ranks {once}. DDP and FSDP average "
                "them by themselves.",
            )
        if is_about(parts):
            yield (
                f", and there are {parts} micro-batches{name}",
                f"The loss is divided by the number of micro-batches {once}. A pipeline's "
                "schedule does that by itself, unless it has scale_grads=False.",
            )
        if is_about(ranks * parts):
            yield (
                f", and there are {ranks} ranks{name} with {parts} micro-batches each",
                f"The loss is divided by the number of all micro-batches {once}.",
            )
        before = max(1, own.steps[row - 1].micro_batches) if row else parts
        if is_about(parts / before):
            yield (
                f", and this step has {parts} micro-batches{name}, where the last had {before}",
                "Divide the loss by the number of micro-batches that the step really has.",
            )
    for own, name in ((pair.candidate, ""), (pair.reference, " in the reference")):
        if own.steps[row].has_scaler and difference.stage == "step":
            yield (
                f", and there is a loss scaler{name}",
                "Call scaler.unscale_(optimizer) once, before clipping.",
            )
    if difference.stage == "step":
        yield "", "Compare how the two runs clip, unscale and divide their gradients."
    if difference.is_partial:
        yield "", _FIX_FOR_SOME
    yield "", "Compare what the loss is divided by: a sum in the place of a mean, or another count."


def _update(search: DifferenceSearch, difference: Difference) -> tuple[str, str]:
    """Return the reason and the fix for a difference in the changes to the weights."""
    if difference.is_between_steps:
        reason = "Only one of the programs changes these weights between this step and the next."
        return reason, "Look for a clamp, a decay or a copy that is done outside the optimizer."
    assert search.updates is not None
    reason = f"The gradients agree, and the changes to these weights {_size(difference)}."
    ours, theirs = search.updates.settings(difference.row, int(np.argmax(difference.differs)))
    if bool(ours) != bool(theirs):
        reason += (
            f" Only the {'reference' if ours else 'candidate'}'s optimizer has a .grad for them."
        )
        return (
            reason,
            "Hold the same parameters in both optimizers, and clear .grad alike: None skips a "
            "parameter, and zeros do not.",
        )
    shared = (key for key in ours if key in theirs and key not in (*KERNEL_SETTINGS, "initial_lr"))
    changes = [
        f"`{key}` is {_shown(theirs[key])}, and {_shown(ours[key])} in the reference"
        for key in shared
        if _shown(ours[key]) != _shown(theirs[key])
    ]
    if not changes:
        return reason, "Compare the optimizers' code, and the state that they start from."
    fix = "Give the optimizers the same settings for these parameters."
    if difference.row and ours.get("lr") != theirs.get("lr"):
        fix = "Step the schedule once for each step of the optimizer, and give it the same length."
    return f"{reason} The optimizer's {'; '.join(changes)}.", fix


def _shown(setting: object) -> str:
    """Format an optimizer's setting for a message. A class is shown without its module."""
    if isinstance(setting, list):
        return f"({', '.join(map(_shown, setting))})"
    is_number = isinstance(setting, float | int) and not isinstance(setting, bool)
    return f"{setting:.6g}" if is_number else str(setting).rpartition(".")[2]
