"""Verdicts on a backward pass as a whole: it would raise, or it gives NaN or Inf."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gradwalk._debug.causes.rules import errors, non_finite, saved_tensors
from gradwalk._debug.causes.verdict import Verdict, at
from gradwalk._debug.evidence import finite
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.report.names import Folder
from gradwalk._walk.load import C

_LISTED_PLACES = 3


class Failure(NamedTuple):
    verdict: Verdict
    inputs: Sequence[int] = ()  # those that lie behind it


def of_faults(faults: Iterable[Fault]) -> list[Failure]:
    return _merged(Failure(_of_fault(fault), fault.inputs) for fault in faults)


def _of_fault(fault: Fault) -> Verdict:
    kind = fault.obstacle.kind
    if kind == C.ObstacleKind.MODIFIED:
        return saved_tensors.modified(fault)
    if kind == C.ObstacleKind.FREED:
        return saved_tensors.freed(fault)
    if kind == C.ObstacleKind.EVAL_MODE:
        return errors.in_eval_mode(fault)
    return errors.no_derivative(fault)


def kind_of_error(error: BaseException | str) -> C.ObstacleKind | None:
    """torch raises RuntimeError for all of these, so only its text tells them apart."""
    kinds = C.ObstacleKind
    signs = {
        kinds.MODIFIED: ("modified by an inplace operation",),
        kinds.FREED: ("through the graph a second time",),
        kinds.EVAL_MODE: ("can only be called in training mode",),
        kinds.NO_FORMULA: ("derivative for", "@once_differentiable", "support double backward"),
    }
    text = str(error)
    return next((kind for kind, texts in signs.items() if any(t in text for t in texts)), None)


def is_refusal(error: BaseException) -> bool:
    """Whether the engine would not start, for want of a path."""
    signs = ("appears to not have been used in the graph", "does not require grad")
    return any(sign in str(error) for sign in signs)


def of_error_alone(error: BaseException | str) -> Verdict:
    match kind_of_error(error):
        case C.ObstacleKind.MODIFIED:
            return saved_tensors.by_error_alone(str(error))
        case C.ObstacleKind.FREED:
            return saved_tensors.without_history()
        case C.ObstacleKind.EVAL_MODE:
            return errors.in_eval_mode(None)
    return errors.by_error_alone(str(error))


def of_origins(
    origins: Iterable[finite.Origin], subjects: Sequence[Subject], last_step: Site | None = None
) -> list[Failure]:
    return _merged(Failure(_of_origin(o, subjects, last_step), o.inputs) for o in origins)


def of_dropped_loss(
    origin: finite.Origin, subjects: Sequence[Subject] = (), last_step: Site | None = None
) -> Verdict:
    return non_finite.in_dropped_loss(_of_origin(origin, subjects, last_step))


def _of_origin(origin: finite.Origin, subjects: Sequence[Subject], step: Site | None) -> Verdict:
    op = origin.op
    if op and op.kind == C.OpKind.SOURCE and not origin.is_in_derivative:
        weights = [s for s in subjects if isinstance(s.value, torch.nn.Parameter)]
        found = finite.non_finite([subject.value for subject in weights])
        if bad := [weights[i] for i, holds in found.items() if holds & origin.made]:
            return in_weights(weights, bad, step)
    return non_finite.from_origin(origin)


def in_weights(weights: Sequence[Subject], bad: Sequence[Subject], step: Site | None) -> Verdict:
    names = Folder(s.name for s in weights).summary([s.name for s in bad])
    is_half = any(getattr(s.held, "dtype", None) == torch.float16 for s in bad)
    return non_finite.in_weights(names, step, is_half)


def _merged(failures: Iterable[Failure]) -> list[Failure]:
    """One for each line to edit. One write may spoil what several lines have saved."""
    alike: dict[object, list[Failure]] = {}
    for failure in failures:
        verdict = failure.verdict
        site = verdict.site
        by_line = site.place and verdict.cause in (Cause.MODIFIED_IN_PLACE, Cause.FREED_GRAPH)
        key = verdict.cause, site.place, site.library, "" if by_line else verdict.variant
        alike.setdefault(key, []).append(failure)
    return [
        Failure(_with_other_savers(group), [index for each in group for index in each.inputs])
        for group in alike.values()
    ]


def _with_other_savers(group: Sequence[Failure]) -> Verdict:
    first = group[0].verdict
    if first.variant not in (Rule.CLONE_INPUT, Rule.CLONE_RESULT):  # others remove the write
        return first
    lines = dict.fromkeys(dict(each.verdict.places).get("saved") for each in group)
    others = [at(Site(line)) for line in list(lines)[1:] if line][:_LISTED_PLACES]
    note = f"It is also saved{' and'.join(others)}, where it needs a copy too."
    return first.noting(note) if others else first
