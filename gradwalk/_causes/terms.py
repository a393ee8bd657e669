"""Which loss term trains which parameter."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from gradwalk._causes.decide import Diagnosis
from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import frozen, left_torch
from gradwalk._causes.verdict import IDLE, Verdict
from gradwalk._core.arguments import find_endpoints, requires_grad
from gradwalk._evidence.case import Evidence
from gradwalk._evidence.subjects import Subject
from gradwalk._evidence.trace import Recording
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

#: These say where a parameter went, not what is wrong with the term.
_BESIDE_THE_POINT = (None, *IDLE, Cause.DERIVED_INPUT)


def check(outputs: object) -> None:
    if not isinstance(outputs, Mapping):
        raise TypeError(
            "terms=True needs outputs to be a mapping of named losses, not a "
            f"{type(outputs).__name__}. "
            'Pass {"name": loss, ...}.'
        )


def judge(
    draft: Draft,
    outputs: Any,
    parameters: Sequence[Subject],
    recorder: C.Recorder | None,
    whole: bool,
) -> None:
    """Adds the parameters that each term trains, and a verdict on each term that trains none."""
    roots = {str(name): find_endpoints(value) for name, value in outputs.items()}
    numbers = {str(name) for name, value in outputs.items() if isinstance(value, float)}
    roots = {name: found for name, found in roots.items() if found or name in numbers}
    trainable = [subject for subject in parameters if requires_grad(subject.value)]

    flat, inputs = (
        [root for found in roots.values() for root in found],
        [s.value for s in trainable],
    )
    graph = C.GraphQuery(flat)
    term_of_root = [term for term, found in enumerate(roots.values()) for _ in found]
    hits = graph.trained_by(term_of_root, len(roots), inputs)
    behind: list[set[int]] = [set() for _ in roots]
    if recorder is not None and (graph.has_checkpoint() or not all(hits)):
        by_root = Recording(recorder, flat, inputs).query.inputs_behind_outputs()
        for term, positions in zip(term_of_root, by_root, strict=True):
            behind[term].update(positions)

    for (name, found), indices, sources in zip(roots.items(), hits, behind, strict=True):
        verdicts: list[Verdict] = []
        # A checkpoint hides some parameters from the graph.
        if found and (not indices or graph.has_checkpoint()):
            # Asking each term about every parameter would take quadratic time. If the trace shows
            # none behind it, they may still feed it through Python's numbers.
            asked = sorted({*sources, *indices}) if sources else range(len(trainable))
            if recorder is None and not any(map(requires_grad, found)):
                asked = asked[:1]  # with neither a graph nor a trace, all get the same verdict
            subjects = [trainable[index] for index in asked]
            verdicts = Diagnosis(Evidence(found, subjects, recorder, whole)).verdicts()
            indices = [i for i, verdict in zip(asked, verdicts, strict=True) if verdict.is_sound]
        draft.terms[name] = tuple(trainable[i].name for i in indices)
        if not indices:
            otherwise = frozen.constant_term() if found else left_torch.term_is_number()
            draft.add_failed_term(name, _commonest(verdicts) or otherwise)


def _commonest(verdicts: list[Verdict]) -> Verdict | None:
    telling = [verdict for verdict in verdicts if verdict.cause not in _BESIDE_THE_POINT]
    counts = collections.Counter((verdict.cause, verdict.site.place) for verdict in telling)

    def weight(verdict: Verdict) -> tuple[bool, bool, int]:
        # The cut that is nearest to the term explains it best.
        return (
            verdict.cause is not Cause.UNDETERMINED,
            not verdict.has_later_cut,
            counts[verdict.cause, verdict.site.place],
        )

    return max(telling, key=weight, default=None)
