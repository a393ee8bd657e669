"""The first NaN or Inf of a loop that matters. One that a loss scaler recovers from does not."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator

from torch import Tensor

from gradwalk._debug.causes import failures
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import non_finite
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, LogEntries, Loop, OptimizerStep
from gradwalk._debug.checks.untraced_nan import UntracedNan
from gradwalk._debug.evidence import finite, frameworks, optimizers, source
from gradwalk._debug.evidence.finite import FiniteCheck, Holds, Origin
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Log, LogEntry, Span, UrgentEntry
from gradwalk._debug.log.weight import grad_of, memory_of
from gradwalk._debug.torch_ import frames
from gradwalk._debug.torch_.batch import checked
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.load import C

#: A scaler that has found its scale skips a step now and then, and never this many in a row.
_SKIPS_AFTER_A_STEP = 5
#: From its first scale of 2**16 or so, it may need this many.
_SKIPS_AT_THE_START = 30


class Harm(enum.Enum):
    SURE = enum.auto()  # it is in the loss, or in the weights
    UNLESS_CLEANED = enum.auto()  # it is in .grad, which the program may yet put right
    UNLESS_SKIPPED = enum.auto()  # it may be an overflow that a loss scaler expects


@dataclasses.dataclass(frozen=True)
class NonFiniteEntry(UrgentEntry):
    harm: Harm = Harm.SURE


@dataclasses.dataclass(frozen=True)
class MetByStep(LogEntry):
    """A step was taken after it."""

    spoilt: NonFiniteEntry
    was_applied: bool  # the gradients were still not finite


@dataclasses.dataclass(frozen=True)
class InWeights(UrgentEntry):
    """They hold NaN at the end."""


class NonFinite(Check):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._last_step: tuple[str, int] | None = None
        self._untraced = UntracedNan(loop)

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.non_finite.append(self._on_untraced)

    def _on_untraced(self, event: C.NonFiniteEvent | None, call: BackwardCall | None) -> None:
        """Without an `event`, the loss of `call` is not finite, and its pass is about to run."""
        loop, log = self.loop, self.loop.log
        assert loop.observer is not None
        step, where = (event.step, event.where) if event else (loop.step, C.Where.IN_LOSS)
        latest = max(
            log.seen(NonFiniteEntry).items(), key=lambda pair: pair[1].last_pass, default=None
        )
        is_recent = latest is not None and latest[1].last >= step - 1
        if _applied(log) or (is_recent and not loop.clock.is_due("non-finite again")):
            return
        subjects = self._trained_subjects()
        found = finite.non_finite(list(map(memory_of, subjects)))
        bad = [subjects[index] for index, holds in found.items() if holds & Holds.NAN]
        is_late = event is not None and call is None  # its values came from a device
        if bad and latest and is_recent:
            return log.see(step, MetByStep(latest[0], was_applied=True))
        if where == C.Where.IN_WEIGHTS or (bad and not is_late):
            if bad:
                verdict = failures.in_weights(subjects, bad, self._site_of_last_step())
                log.see(step, NonFiniteEntry(verdict.stripped()))
            return
        if latest and latest[1].last == step:
            return  # the gradients only follow from the loss
        verdict, weights = self._untraced.verdict(event, call)
        is_sure = bool(bad) or (where == C.Where.IN_LOSS and not loop.observer.is_scaled)
        log.see(
            step,
            NonFiniteEntry(
                verdict.stripped(), weights, Harm.SURE if is_sure else Harm.UNLESS_SKIPPED
            ),
        )
        loop.events.each_step.add(self._before_next_step)

    def _before_next_step(self, step: OptimizerStep) -> LogEntries:
        self.loop.events.each_step.discard(self._before_next_step)
        return () if self.loop.clock.is_judging else self.before_step(step)

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        if self.loop.observer and running.finite:
            self._untraced.remember(running)
            is_half = "Half" in running.evidence.graph.dtypes()
            self.loop.observer.is_scaled = is_half or running.finite.is_scaled
        if _applied(self.loop.log):  # all later ones only follow from that
            return
        evidence, weights = running.evidence, list(running.bound)
        origins = self._origins(running)
        found = failures.of_origins(origins, evidence.subjects, self._site_of_last_step())
        if not found and running.grads and (hidden := running.grads.non_finite()):
            found = [failures.Failure(non_finite.in_grad_alone(), list(hidden))]
        for verdict, inputs in found:
            spoilt = frozenset(weights[index].number for index in inputs if weights)
            yield NonFiniteEntry(verdict.stripped(), spoilt, self._harm(running, origins))
        if found and self.loop.observer:
            self.loop.events.each_step.add(self._before_next_step)
        if not found and running.finite:
            yield from self._dropped_loss(evidence.recorder, has_died=False)

    def _origins(self, running: BackwardPass) -> list[Origin]:
        evidence = running.evidence
        if running.finite:
            # In a program that has neither a model nor an optimizer, any leaf may be a weight.
            inputs = evidence.inputs if self.loop.log.weights else evidence.graph.leaves()
            origins = running.finite.origins(running.probe, [*inputs])
            if self.loop.log.seen(NonFiniteEntry):  # which may be what .grad still holds
                origins = [o for o in origins if o.op or not o.is_ambiguous]
            return [o for o in origins if o.is_in_loss or not self._was_mended(running, o)]
        if evidence.origins is not None or not evidence.checked_values:
            return evidence.origins or []
        check = FiniteCheck(
            evidence.graph, evidence.outputs, evidence.recorder, True, self.loop.batch
        )
        self.loop.read(running.step)
        return check.origins(None, [])

    def _was_mended(self, running: BackwardPass, origin: Origin) -> bool:
        """By a hook on the parameters, such as nan_to_num."""
        if not running.may_read_grads:
            return False
        grads = self._grads_behind(running, origin)
        checks = checked(grads)
        return None not in map(checks.is_nonzero, range(len(grads))) and not checks.found()

    def _grads_behind(self, running: BackwardPass, origin: Origin) -> list[Tensor | None]:
        evidence = running.evidence
        held = [subject.held for subject in evidence.subjects] or evidence.graph.leaves()
        return [grad_of(held[index]) for index in origin.inputs]

    def _harm(self, running: BackwardPass, origins: list[Origin]) -> Harm:
        if running.finite is None:
            return Harm.SURE
        in_half = all(o.is_in_derivative and o.gradient and o.gradient.is_half for o in origins)
        if in_half or running.finite.is_scaled:
            return Harm.UNLESS_SKIPPED
        if any(origin.is_in_loss for origin in origins):
            return Harm.SURE
        # Where hooks take the gradients away, as ZeRO's do, only the step shows what is applied.
        grads = (grad for origin in origins for grad in self._grads_behind(running, origin))
        are_taken = running.may_read_grads and all(grad is None for grad in grads)
        return Harm.UNLESS_SKIPPED if are_taken else Harm.UNLESS_CLEANED

    def before_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        log, due = self.loop.log, []
        for spoilt, span in log.seen(NonFiniteEntry).items():
            own = [w for w in step.bound if w.number in spoilt.weights]
            since = step.optimizer_handle.stepped_after if own else log.stepped_after
            is_own = own or not any(
                log.weights[n].record.optimizer for n in spoilt.weights if n in log.weights
            )
            # A program that only passes over a bad gradient has not cleaned it.
            is_fresh = spoilt.harm is Harm.UNLESS_SKIPPED or span.last_pass == log.passes
            if is_own and span.last_pass > since and spoilt.harm is not Harm.SURE:
                due.append((spoilt, is_fresh))
        if due:
            is_spoilt = bool(checked(map(grad_of, optimizers.held_by(step.optimizer))).found())
            step.is_skipped = is_spoilt and _is_told_to_skip(step)
            if step.is_skipped:
                return
            yield from (
                MetByStep(each, is_spoilt) for each, is_fresh in due if is_spoilt or is_fresh
            )
        self._last_step = frames.calling_line()

    def at_end(self, has_died: bool) -> Iterator[LogEntry]:
        """For what the last step did, which no later pass has seen."""
        log, recorders = self.loop.log, self.loop.recorders()
        if log.is_predicted or _applied(log):
            return
        if recorders and not log.crash:
            self.loop.batch.add(recorders[0].checks())
            self.loop.read(log.steps + 1)
            if dropped := list(self._dropped_loss(recorders[0], has_died)):
                yield from dropped
                return
        weights = self._trained_subjects() if log.steps else []
        found = finite.non_finite(list(map(memory_of, weights)))
        if bad := [weights[index] for index, holds in found.items() if holds & Holds.NAN]:
            verdict = failures.in_weights(weights, bad, self._site_of_last_step())
            yield InWeights(verdict)

    def _dropped_loss(self, recorder: C.Recorder | None, has_died: bool) -> Iterator[LogEntry]:
        """A program may test its loss, and skip the pass or stop."""
        if recorder and frameworks.passes_tensors(recorder):  # see is_inferring_shapes
            return
        if recorder and (origin := finite.dropped_loss(recorder, has_died)):
            subjects = list(self.loop.roster.everything().values())
            yield NonFiniteEntry(
                failures.of_dropped_loss(origin, subjects, self._site_of_last_step()).stripped()
            )

    def _trained_subjects(self) -> list[Subject]:
        """Leave out what has never trained, since packed 4-bit weights only look like floats."""
        logs = self.loop.log.weights
        return [
            subject
            for weight, subject in self.loop.roster.everything().items()
            if logs[weight.number].first_step or logs[weight.number].was_reached
        ]

    def _site_of_last_step(self) -> Site | None:
        return Site(source.place_at(*self._last_step)) if self._last_step else None

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        spans = log.seen(NonFiniteEntry)
        found = _applied(log) + [s for s in spans if _is_left_in_grad(log, s)]
        if found:
            first = min(spans[each].first_pass for each in found)
            for each in (each for each in dict.fromkeys(found) if spans[each].first_pass == first):
                verdict = log.dated(each.verdict, spans[each])
                draft.fail(verdict, log.identities(each.weights) if log.is_predicted else ())
            return
        overflows = [each for each in spans if each.harm is Harm.UNLESS_SKIPPED]
        # The latest cause is the telling one: by then the scale is at its lowest.
        latest = max(overflows, key=lambda each: spans[each].last_pass, default=None)
        if latest and (passes := _passes_without_step(log, latest, spans[latest])):
            verdict = dataclasses.replace(latest.verdict, step=spans[latest].last)
            draft.fail(non_finite.never_applied(verdict, passes))
        else:
            draft.failures += (each.verdict for each in log.seen(InWeights))


def _is_told_to_skip(step: OptimizerStep) -> bool:
    """A scaler calls a fused optimizer, or one that takes the scaler, even for a bad step."""
    has_flag = getattr(step.optimizer, "found_inf", None) is not None
    return has_flag or frames.is_called_by_scaler()


def _applied(log: Log) -> list[NonFiniteEntry]:
    sure = [each for each in log.seen(NonFiniteEntry) if each.harm is Harm.SURE]
    return sure + [met.spoilt for met in log.seen(MetByStep) if met.was_applied]


def _is_left_in_grad(log: Log, spoilt: NonFiniteEntry) -> bool:
    cleaned = log.seen(MetByStep).get(MetByStep(spoilt, was_applied=False))
    is_cleaned = cleaned and cleaned.last_pass >= log.seen(NonFiniteEntry)[spoilt].last_pass
    return spoilt.harm is Harm.UNLESS_CLEANED and not is_cleaned


def _passes_without_step(log: Log, spoilt: NonFiniteEntry, span: Span) -> int:
    """0 unless they are too many for a scaler that is only finding its scale."""
    stepped = [w for n in spoilt.weights if (w := log.weights.get(n)) and w.record.optimizer]
    after = max((weight.stepped_after for weight in stepped), default=log.stepped_after)
    steps = max((weight.steps for weight in stepped), default=log.steps)
    patience = 1 if log.has_ended else _SKIPS_AT_THE_START
    if steps:
        patience = _SKIPS_AFTER_A_STEP * after // steps
    passes = span.last_pass - after
    return passes if passes >= patience else 0
