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
    """A verdict on a whole backward pass, with the inputs that it affects."""

    verdict: Verdict
    inputs: Sequence[int] = ()  # the positions of the inputs that lie behind the failure


def of_faults(faults: Iterable[Fault]) -> list[Failure]:
    """Return the failures for the nodes at which backward raises, merged by the line to edit."""
    return _merged(Failure(_of_fault(fault), fault.inputs) for fault in faults)


def _of_fault(fault: Fault) -> Verdict:
    """Return the verdict for one fault, according to its kind of obstacle."""
    kind = fault.obstacle.kind
    if kind == C.ObstacleKind.MODIFIED:
        return saved_tensors.modified(fault)
    if kind == C.ObstacleKind.FREED:
        return saved_tensors.freed(fault)
    if kind == C.ObstacleKind.EVAL_MODE:
        return errors.in_eval_mode(fault)
    return errors.no_derivative(fault)


def kind_of_error(error: BaseException | str) -> C.ObstacleKind | None:
    """Return the kind of obstacle that an error from backward reports, or None for another error.

    torch raises RuntimeError for all of these, so only the text tells them apart.
    """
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
    """Return whether the error says that the engine found no path to differentiate along."""
    signs = ("appears to not have been used in the graph", "does not require grad")
    return any(sign in str(error) for sign in signs)


def of_error_alone(error: BaseException | str) -> Verdict:
    """Return a verdict from an error's text, for when the graph shows no node that explains it."""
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
    """Return the failures for the places that made NaN or Inf, merged by the line to edit.

    `last_step` is the optimizer's last step, which is blamed if the weights are not finite.
    """
    return _merged(Failure(_of_origin(o, subjects, last_step), o.inputs) for o in origins)


def of_dropped_loss(
    origin: finite.Origin, subjects: Sequence[Subject] = (), last_step: Site | None = None
) -> Verdict:
    """Return the verdict for a loss that is NaN or Inf, and on which backward was never called."""
    return non_finite.in_dropped_loss(_of_origin(origin, subjects, last_step))


def _of_origin(origin: finite.Origin, subjects: Sequence[Subject], step: Site | None) -> Verdict:
    """Return the verdict for one origin, blaming the weights if they brought the NaN or Inf in."""
    op = origin.op
    if op and op.kind == C.OpKind.SOURCE and not origin.is_in_derivative:
        weights = [s for s in subjects if isinstance(s.value, torch.nn.Parameter)]
        found = finite.non_finite([subject.value for subject in weights])
        bad = [weights[i] for i, holds in found.items() if holds & origin.made]
        if bad:
            return in_weights(weights, bad, step)
    return non_finite.from_origin(origin)


def in_weights(weights: Sequence[Subject], bad: Sequence[Subject], step: Site | None) -> Verdict:
    """Return the verdict for the `bad` weights, which hold NaN or Inf, among all `weights`."""
    names = Folder(s.name for s in weights).summary([s.name for s in bad])
    is_half = any(getattr(s.held, "dtype", None) == torch.float16 for s in bad)
    return non_finite.in_weights(names, step, is_half)


def _merged(failures: Iterable[Failure]) -> list[Failure]:
    """Merge the failures into one for each line to edit.

    One write in place may invalidate the tensors that several lines have saved.
    """
    alike: dict[object, list[Failure]] = {}
    for failure in failures:
        verdict = failure.verdict
        site = verdict.site
        variant = verdict.variant
        if site.place and verdict.cause in (Cause.MODIFIED_IN_PLACE, Cause.FREED_GRAPH):
            variant = ""  # These are merged by their line, whatever their fixes.
        key = verdict.cause, site.place, site.library, variant
        alike.setdefault(key, []).append(failure)
    merged = []
    for group in alike.values():
        inputs = [index for failure in group for index in failure.inputs]
        merged.append(Failure(_with_other_savers(group), inputs))
    return merged


def _with_other_savers(group: Sequence[Failure]) -> Verdict:
    """Return the group's first verdict, with a note on any other lines that need a .clone()."""
    first = group[0].verdict
    if first.variant not in (Rule.CLONE_INPUT, Rule.CLONE_RESULT):
        return first  # Any other fix removes the write, which helps every line that saved it.
    lines = dict.fromkeys(dict(each.verdict.places).get("saved") for each in group)
    others = [at(Site(line)) for line in list(lines)[1:] if line][:_LISTED_PLACES]
    note = f"It is also saved{' and'.join(others)}, where it needs a copy too."
    return first.noting(note) if others else first
