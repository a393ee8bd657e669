"""Recognise the passes and steps that are as ones already judged, by native signatures alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.checks.check import Check, Loop, is_later_look
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.log.log import Grad, Holding, PassRecord, StepRecord
from gradwalk._debug.log.weight import Bound, Holder, Model
from gradwalk._debug.session.defaults import DEFAULT_STEPS
from gradwalk._debug.session.passes import PassObserver, PastPass, Probed
from gradwalk._walk.load import C
from gradwalk._walk.parameters import named_parameters

_MOST_PASSES, _MOST_OPTIMIZERS, _MOST_LINES = 8, 64, 100_000


@dataclasses.dataclass(eq=False)
class KnownPass:
    record: PassRecord
    past: PastPass
    delivery: int
    weights: int  # the signature of all that its owners have, in the graph or not
    owners: set[Model | Holder]
    last_seen: int = 0
    is_confirmed: bool = False  # a second pass has had the same record


class Routine:
    """A pass is routine if its graph, its weights and what it delivers are as in two before it, no
    new line has run, and it is calm. A step is, if only such passes have led up to it.

    They are counted, and no check hears of them. The steps of the later looks are never routine.
    """

    def __init__(self, loop: Loop, checks: Sequence[Check]) -> None:
        self._loop, self._log, self._checks = loop, loop.log, checks
        self._passes: dict[int, KnownPass] = {}  # by signature
        self._steps: dict[Holder, tuple[StepRecord, set[object]]] = {}  # with what led to it
        self._lines: set[int] = set()
        self._read: tuple[C.Recorder | None, int] = None, 0  # how many of a trace's are in that
        self._last_judged = self._last_unknown = 0  # the numbers of passes
        # See Note [Sparing a device] in csrc/arithmetic.h.
        self.spares_forward = self.spares_backward = False

    def forget(self) -> None:
        self._passes.clear()
        self._steps.clear()

    def expect(self, probed: Probed) -> KnownPass | None:
        """Before the pass runs."""
        if not self._log.watches_all or self._log.extras.verify or not probed.fills_all:
            return None
        if self._has_new_lines(probed.recording.recorder):
            self.forget()
        probed.signature = C.signature_of_graph(probed.graph, self._loop.roster.weights_by_id)
        known = self._passes.get(probed.signature)
        if not (known and known.is_confirmed and known.weights == _weights_of(known.owners)):
            return None
        holders = [owner for owner in known.owners if isinstance(owner, Holder)]
        if self._is_due(holders):
            return None
        # Should a recomputation or a hook go wrong, its ops are what tells why.
        if probed.probe and not probed.probe.has_inner_hooks():
            recomputes = known.past.recording.recorder.has_recomputed()
            probed.recording.recorder.set_passing_over_nodes(not recomputes)
        return known

    def repeat_pass(self, probed: Probed, known: KnownPass) -> PastPass | None:
        """Logs it, unless it has turned out to differ."""
        if not probed.is_calm or probed.delivery() != known.delivery:
            return None
        self._log.repeat(known.record)
        known.last_seen = self._log.passes
        verdicts = dict(known.past.verdicts)
        return PastPass(
            self._log.passes, probed.recording, probed.is_whole, known.past.size, verdicts
        )

    def add_pass(self, record: PassRecord, observer: PassObserver | None) -> None:
        """One that has just been judged and logged. Without `observer`, it cannot recur."""
        self._last_judged = self._log.passes
        if observer is None or not _can_recur(observer, record):
            self._last_unknown = self._log.passes
            return
        probed, bound = observer.probed, observer.running.bound
        assert probed.signature is not None
        known, delivery = self._passes.pop(probed.signature, None), probed.delivery()
        arrivals = {n: each for n, each in record.arrivals.items() if each.verdict.is_sound}
        owners = {owner for weight in bound for owner in (weight.model, weight.holder) if owner}
        seen = arrivals, delivery, (weights := _weights_of(owners))
        if known and (known.record.arrivals, known.delivery, known.weights) == seen:
            known.is_confirmed, known.past = True, observer.past
        else:
            reached = PassRecord(record.step, arrivals)
            known = KnownPass(reached, observer.past, delivery, weights, owners)
        if len(self._passes) == _MOST_PASSES:
            self._last_unknown = self._log.passes
            del self._passes[next(iter(self._passes))]
        self._passes[probed.signature], known.last_seen = known, self._log.passes

    def spare_if_steady(self, probed: Probed, record: PassRecord) -> None:
        """After a pass that was judged. A spared backward pass is known by what is in .grad."""
        log = self._log
        has_begun = log.passes >= DEFAULT_STEPS and (log.steps or not self._loop.roster.holders())
        self.spares_forward = bool(log.watches_all and has_begun and probed.is_calm)
        is_plain = not _has_zeros(record) and C.has_all_grads(probed.graph)
        self.spares_backward = self.spares_forward and is_plain

    def key_of_step(self, holder: Holder, optimizer: Optimizer) -> object:
        """Before the step: all that its outcomes depend on, or None if that is not known."""
        passes = [each for each in self._passes.values() if each.last_seen > holder.stepped_after]
        if not passes or self._last_unknown > holder.stepped_after:
            return None
        return frozenset(passes), C.signature_of_tensors([*optimizers.held_by(optimizer)], True)

    def expect_step(self, holder: Holder, key: object) -> StepRecord | None:
        record, keys = self._steps.get(holder, (None, ()))
        is_routine = key in keys and self._last_judged <= holder.stepped_after
        return record if is_routine and not self._is_due([holder]) else None

    def add_step(self, holder: Holder, key: object, record: StepRecord, bound: Bound) -> None:
        """One that has just been judged and logged."""
        known, keys = self._steps.pop(holder, (None, set()))
        is_plain = all(weight.holding is Holding.ITSELF for weight in bound) and not any(
            each.grad is Grad.ZEROS for each in record.outcomes.values()
        )
        if key and is_plain and len(self._steps) < _MOST_OPTIMIZERS:
            is_same = known and known.outcomes == record.outcomes and len(keys) < _MOST_PASSES
            self._steps[holder] = record, {key, *keys} if is_same else {key}

    def _is_due(self, holders: Iterable[Holder]) -> bool:
        """Checks compare what a later look has seen with what the next step brings."""
        counts = [count for holder in holders for count in (holder.steps, holder.calls)]
        counts = counts or [self._log.steps or self._log.passes]
        is_look = any(is_later_look(count) or is_later_look(count + 1) for count in counts)
        return is_look or any(check.is_busy() for check in self._checks)

    def _has_new_lines(self, recorder: C.Recorder) -> bool:
        start = self._read[1] if self._read[0] is recorder else 0
        found = recorder.lines(start)
        self._read = recorder, start + len(found)
        if self._lines.issuperset(found):
            return False
        if len(self._lines) > _MOST_LINES:
            self._lines.clear()
        self._lines.update(found)
        return True


def _weights_of(owners: Iterable[Model | Holder]) -> int:
    def tensors_of(owner: nn.Module | Optimizer | None) -> list[Tensor]:
        if isinstance(owner, nn.Module):
            return named_parameters(owner)[1]
        return [*optimizers.held_by(owner)] if owner else []

    return sum(C.signature_of_tensors(tensors_of(each.get()), False) for each in owners)


def _has_zeros(record: PassRecord) -> bool:
    return any(arrival.grad is Grad.ZEROS for arrival in record.arrivals.values())


def _can_recur(observer: PassObserver, record: PassRecord) -> bool:
    """Not if the graph hides weights, as under FSDP, or if one has yet to get more than zeros."""
    probed, subjects = observer.probed, observer.running.bound.values()
    if probed.signature is None or not probed.is_calm or probed.graph.has_checkpoint():
        return False
    return not _has_zeros(record) and all(subject.value is subject.held for subject in subjects)
