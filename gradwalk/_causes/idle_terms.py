"""Warn of the summands of a loss that train nothing, and stay silent where that is meant."""

from __future__ import annotations

import dataclasses

from gradwalk._causes.cut import Cut
from gradwalk._causes.cuts import Cuts
from gradwalk._causes.decide import CUT_RULES
from gradwalk._causes.rules import left_torch, torch_helpers, zeros
from gradwalk._causes.verdict import Verdict, label, places
from gradwalk._evidence.trace import Recording, Site
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

#: Naming a cut takes a pass over the whole trace.
_MOST_NAMED_AT_ONCE = 16
#: As in `.detach().cpu().numpy()`, and then the op that reads the array.
_OPS_TO_RETURN = 6


class TermFinder:
    """Each term is looked into once, however many passes have it."""

    def __init__(self) -> None:
        self._known: set[object] = set()
        self._looks = 0

    def find(self, recording: Recording, applied: list[int]) -> list[Verdict]:
        """`applied` are the positions of the recording's inputs that an optimizer steps."""
        search = recording.query.search_terms(applied)
        new = self._new(search, recording)
        self._looks += search.may_hide_number
        # This reads source files. A number may be the term, or show which cut is to blame for it.
        if new or (search.may_hide_number and self._looks & (self._looks - 1) == 0):
            seen = set(new)
            recording.follow_numbers()
            search = recording.query.search_terms(applied)
            new = self._new(search, recording)
            self._known.update(seen, new)
        named = ((term, _cut_of(term, recording, search, applied)) for term in new.values())
        return [_as_warning(verdict, term, recording) for term, verdict in named if verdict]

    def _new(self, search: C.TermSearch, recording: Recording) -> dict[object, C.IdleTerm]:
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
    if term.gradient is not None:
        return torch_helpers.without_create_graph(Cut(recording, [recording.op(term.gradient)]))
    if term.escape is not None:
        path = [recording.op(term.escape), recording.op(term.added)]
        return left_torch.escapes(Cut(recording, path))
    if term.zeroed_by is not None:
        op = recording.op(term.zeroed_by)
        return zeros.always(label(op), op)

    recording.query.focus(term.value)
    histories = recording.query.histories()
    own = [histories[index] for index in applied]
    # The cut that is nearest to the term is the one that leaves it with nothing at all.
    by_cut = {history.cut: history for history in own if history.cut is not None}
    nearest = [by_cut[cut] for cut in sorted(by_cut, reverse=True)[:_MOST_NAMED_AT_ONCE]] or own
    # A way through an earlier backward pass, as of a saliency map, is the last to blame.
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
    path = [] if history.before_cut is None else recording.path(history.before_cut)
    return any(op.engine for op in path)


def _is_shared(before_cut: int, recording: Recording, search: C.TermSearch) -> bool:
    """Whether what comes out of this cut or a later one, as a matcher's indices do, trains too."""
    value: int | None = before_cut
    while value is not None:
        cut, *after = recording.path(value)
        # A number that leaves torch goes on only at the op that takes it in again.
        ops = [cut, *after[:_OPS_TO_RETURN]]
        has_left = [op.kind == C.OpKind.ESCAPE for op in ops]
        returns = [op for op, left in zip(ops[1:], has_left, strict=False) if left]
        if any(search.feeds_trained_term(op.number) for op in (cut, *returns)):
            return True
        value = recording.next_cut(value)
    return False


def _as_warning(verdict: Verdict, term: C.IdleTerm, recording: Recording) -> Verdict:
    opening = "A term of the loss depends on the parameters, but sends them no gradient."
    if term.gradient is not None:
        opening = "Part of the loss depends on the parameters, but sends them no gradient."
    added = Site(recording.site(term.added_at).nearest)
    return dataclasses.replace(verdict.as_warning(opening), places=places(added=added))
