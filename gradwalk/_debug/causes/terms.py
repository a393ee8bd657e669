"""Find which term of a loss trains which parameter, and which terms train nothing."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.decide import CUT_RULES, Diagnosis
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import detached, frozen, functions, zeros
from gradwalk._debug.causes.verdict import IDLE, Cut, Verdict, label, places
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.arguments import find_endpoints, requires_grad
from gradwalk._walk.load import C

#: These causes say where a parameter went, not what is wrong with the term.
_BESIDE_THE_POINT = (None, *IDLE, Cause.DERIVED_INPUT)


def check(outputs: object) -> None:
    """Raise TypeError unless the outputs are a mapping of named losses, as terms=True needs."""
    if not isinstance(outputs, Mapping):
        raise TypeError(
            "terms=True needs outputs to be a mapping of named losses, not a "
            f'{type(outputs).__name__}. Pass {{"name": loss, ...}}.'
        )


def judge(
    draft: Draft,
    outputs: Any,
    parameters: Sequence[Subject],
    recorder: C.Recorder | None,
    whole: bool,
) -> None:
    """Add to the draft the parameters that each term trains, or a verdict if it trains none."""
    roots = {str(name): find_endpoints(value) for name, value in outputs.items()}
    numbers = {str(name) for name, value in outputs.items() if isinstance(value, float)}
    roots = {name: found for name, found in roots.items() if found or name in numbers}
    trainable = [subject for subject in parameters if requires_grad(subject.value)]

    flat = [root for found in roots.values() for root in found]
    inputs = [subject.value for subject in trainable]
    graph = C.GraphQuery(flat)
    term_of_root = [term for term, found in enumerate(roots.values()) for _ in found]
    answers = graph.trained_by(term_of_root, len(roots), inputs)
    hits = [list(itertools.compress(range(len(inputs)), own)) for own in answers]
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
            otherwise = frozen.constant_term() if found else detached.term_is_number()
            draft.add_failed_term(name, _commonest(verdicts) or otherwise)


def _commonest(verdicts: list[Verdict]) -> Verdict | None:
    """Return the verdict that best explains why a term trains nothing, or None if none does."""
    telling = [verdict for verdict in verdicts if verdict.cause not in _BESIDE_THE_POINT]
    counts = collections.Counter((verdict.cause, verdict.site.place) for verdict in telling)

    def rank(verdict: Verdict) -> tuple[bool, bool, int]:
        # The cut that is nearest to the term explains it best.
        return (
            verdict.cause is not Cause.UNDETERMINED,
            not verdict.has_later_cut,
            counts[verdict.cause, verdict.site.place],
        )

    return max(telling, key=rank, default=None)


#: Explaining a cut takes a scan of the whole trace, so only this many are explained in one call.
_MOST_NAMED_AT_ONCE = 16
#: How many ops after a cut are searched for a value's return to torch. This is enough for
#: `.detach().cpu().numpy()`, and then the op that reads the array.
_OPS_TO_RETURN = 6


class TermFinder:
    """Finds the terms of a loss that depend on the parameters but send them no gradient.

    Each term is examined once, however many passes have it.
    """

    def __init__(self) -> None:
        self._known: set[object] = set()
        self._searches_with_number = 0  # how many found that a Python number may be a term

    def find(self, recording: Recording, applied: list[int]) -> list[Verdict]:
        """Return a warning for each such term that has not been examined before.

        `applied` has the positions of the recording's inputs that an optimizer steps.
        """
        search = recording.query.search_terms(applied)
        new = self._new_terms(search, recording)
        is_due = False
        if search.may_hide_number:
            self._searches_with_number += 1
            is_due = self._searches_with_number.bit_count() == 1  # the 1st, 2nd, 4th, 8th, ...
        # A Python number may be the term, or show which cut is to blame for it. Following numbers
        # reads source files, so it is not done every time.
        if new or is_due:
            seen = set(new)
            recording.follow_numbers()
            search = recording.query.search_terms(applied)
            new = self._new_terms(search, recording)
            self._known.update(seen, new)
        warnings = []
        for term in new.values():
            verdict = _cut_of(term, recording, search, applied)
            if verdict:
                warnings.append(_as_warning(verdict, term, recording))
        return warnings

    def _new_terms(self, search: C.TermSearch, recording: Recording) -> dict[object, C.IdleTerm]:
        """Return the first few terms not yet examined, keyed by where they are made and added."""
        new: dict[object, C.IdleTerm] = {}
        for term in search.terms:
            sites = map(recording.site, (term.made_at, term.added_at))
            key = tuple((site.place, site.library, site.module) for site in sites)
            if key not in self._known and len(new) < _MOST_NAMED_AT_ONCE:
                new.setdefault(key, term)
        return new


def _cut_of(
    term: C.IdleTerm, recording: Recording, search: C.TermSearch, applied: list[int]
) -> Verdict | None:
    """Return the verdict on what cuts a term off, or None if that is unknown or seems meant."""
    if term.gradient is not None:
        return functions.without_create_graph(Cut(recording, [recording.op(term.gradient)]))
    if term.escape is not None:
        path = [recording.op(term.escape), recording.op(term.added)]
        return detached.escapes(Cut(recording, path))
    if term.zeroed_by is not None:
        op = recording.op(term.zeroed_by)
        return zeros.always(label(op), op)

    recording.query.focus(term.value)
    histories = recording.query.histories()
    own = [histories[index] for index in applied]
    # The cut that is nearest to the term is the one that leaves it with nothing at all.
    by_cut = {history.cut: history for history in own if history.cut is not None}
    nearest = [by_cut[cut] for cut in sorted(by_cut, reverse=True)[:_MOST_NAMED_AT_ONCE]] or own
    # A path through an earlier backward pass, such as a saliency map's, is the last to blame.
    history = min(nearest, key=lambda each: _crosses_a_pass(each, recording))
    if history.cut is None or history.before_cut is None or any(h.gets_values for h in own):
        return None
    verdict = Cuts(CUT_RULES).at(recording, history.before_cut, history.other_cut)
    if verdict.cause in (Cause.REPLACED, Cause.UNDETERMINED, Cause.NO_CREATE_GRAPH):
        return None  # a copy of the model, no evidence, or a gradient that another cut follows
    if verdict.cause in (Cause.DETACHED, Cause.NO_GRAD, Cause.LEFT_TORCH):
        # A constant that a sound term uses too is a shift or a target. So is a whole forward pass
        # without grad that is subtracted from one with it, as an old policy's is.
        is_whole_pass = not recording.path_through(history.before_cut)[0].computes
        is_reference = verdict.cause is Cause.NO_GRAD and term.is_subtracted and is_whole_pass
        if is_reference or _is_shared(history.before_cut, recording, search):
            return None
    others = (recording.op(each.cut).site.place for each in nearest if each.cut is not None)
    return dataclasses.replace(verdict, same_fault=frozenset(filter(None, others)))


def _crosses_a_pass(history: C.InputHistory, recording: Recording) -> bool:
    """Return whether the path from the input's first cut goes through a backward pass."""
    path = [] if history.before_cut is None else recording.path(history.before_cut)
    return any(op.engine for op in path)


def _is_shared(before_cut: int, recording: Recording, search: C.TermSearch) -> bool:
    """Return whether the result of this cut, or of a later one, also feeds a term that trains.

    A matcher's indices are an example.
    """
    value: int | None = before_cut
    while value is not None:
        cut, *after = recording.path(value)
        # A number that leaves torch goes on only at the op that takes it in again.
        ops = [cut, *after[:_OPS_TO_RETURN]]
        returns = [op for before, op in itertools.pairwise(ops) if before.kind == C.OpKind.ESCAPE]
        if any(search.feeds_trained_term(op.number) for op in (cut, *returns)):
            return True
        value = recording.query.next_cut(value)
    return False


def _as_warning(verdict: Verdict, term: C.IdleTerm, recording: Recording) -> Verdict:
    """Reword a cut's verdict as a warning about the term, with the line that adds the term."""
    opening = "A term of the loss depends on the parameters, but sends them no gradient."
    if term.gradient is not None:
        opening = "Part of the loss depends on the parameters, but sends them no gradient."
    added = Site(recording.site(term.added_at).nearest)
    return dataclasses.replace(verdict.as_warning(opening), places=places(added=added))
