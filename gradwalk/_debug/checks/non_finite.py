"""Find the first NaN or Inf of a loop that matters. One that a scaler recovers from does not."""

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

#: A loss scaler that has found its scale skips a step now and then, and never this many in a row.
_SKIPS_AFTER_A_STEP = 5
#: It may need this many skips to come down from its first scale of 2**16 or so.
_SKIPS_AT_THE_START = 30


class Harm(enum.Enum):
    """How certain it is that a NaN or Inf damages the training."""

    SURE = enum.auto()  # it is in the loss, or in the weights
    UNLESS_CLEANED = enum.auto()  # it is in .grad, which the program may yet put right
    UNLESS_SKIPPED = enum.auto()  # it may be an overflow that a loss scaler expects


@dataclasses.dataclass(frozen=True)
class NonFiniteEntry(UrgentEntry):
    """A NaN or Inf was found. The verdict gives its origin."""

    harm: Harm = Harm.SURE


@dataclasses.dataclass(frozen=True)
class MetByStep(LogEntry):
    """An optimizer step was taken after a NaN or Inf was found."""

    entry: NonFiniteEntry
    was_applied: bool  # the gradients were still not finite


@dataclasses.dataclass(frozen=True)
class InWeights(UrgentEntry):
    """Some weights hold NaN at the end of the run."""


class NonFinite(Check):
    """Logs each NaN or Inf and what the next step does, and reports the first harmful one."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._last_step: tuple[str, int] | None = None  # the file and line that called step()
        self._untraced = UntracedNan(loop)

    def begin(self, hooks: Hooks) -> None:
        self.loop.events.non_finite.append(self._on_untraced)

    def _on_untraced(self, event: C.NonFiniteEvent | None, call: BackwardCall | None) -> None:
        """Log a NaN or Inf that the observer has found in a step that was not traced.

        Without an `event`, the loss of `call` is not finite, and its pass is about to run.
        """
        loop, log = self.loop, self.loop.log
        assert loop.observer is not None
        if event:
            step, where = event.step, event.where
        else:
            step, where = loop.step, C.Where.IN_LOSS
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
            log.see(step, MetByStep(latest[0], was_applied=True))
            return
        if where == C.Where.IN_WEIGHTS or (bad and not is_late):
            if bad:
                verdict = failures.in_weights(subjects, bad, self._site_of_last_step())
                log.see(step, NonFiniteEntry(verdict.stripped()))
            return
        if latest and latest[1].last == step:
            return  # the gradients only follow from the loss
        verdict, weights = self._untraced.verdict(event, call)
        is_sure = bool(bad) or (where == C.Where.IN_LOSS and not loop.observer.is_scaled)
        harm = Harm.SURE if is_sure else Harm.UNLESS_SKIPPED
        log.see(step, NonFiniteEntry(verdict.stripped(), weights, harm))
        loop.events.each_step.add(self._before_next_step)

    def _before_next_step(self, step: OptimizerStep) -> LogEntries:
        """Run `before_step` for the next step only, unless the session will do so itself."""
        self.loop.events.each_step.discard(self._before_next_step)
        if self.loop.clock.is_judging:
            return ()
        return self.before_step(step)

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Log the origins of any NaN or Inf in this pass, or in a loss that the program dropped."""
        if self.loop.observer and running.finite:
            self._untraced.remember(running)
            is_half = "Half" in running.evidence.graph.dtypes()
            self.loop.observer.is_scaled = is_half or running.finite.is_scaled
        if _applied(self.loop.log):  # any later NaN only follows from the one that was applied
            return
        evidence, weights = running.evidence, list(running.bound)
        origins = self._origins(running)
        found = failures.of_origins(origins, evidence.subjects, self._site_of_last_step())
        if not found and running.grads and (hidden := running.grads.non_finite()):
            found = [failures.Failure(non_finite.in_grad_alone(), list(hidden))]
        for verdict, inputs in found:
            affected = frozenset(weights[index].number for index in inputs if weights)
            yield NonFiniteEntry(verdict.stripped(), affected, self._harm(running, origins))
        if found and self.loop.observer:
            self.loop.events.each_step.add(self._before_next_step)
        if not found and running.finite:
            yield from self._dropped_loss(evidence.recorder, has_died=False)

    def _origins(self, running: BackwardPass) -> list[Origin]:
        """Return where the NaN and Inf that matter in this pass were made."""
        evidence = running.evidence
        if running.finite:
            # In a program that has neither a model nor an optimizer, any leaf may be a weight.
            inputs = evidence.inputs if self.loop.log.weights else evidence.graph.leaves()
            origins = running.finite.origins(running.probe, [*inputs])
            if self.loop.log.seen(NonFiniteEntry):  # .grad may still hold that earlier NaN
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
        """Return whether a hook on the parameters, such as nan_to_num, has made .grad finite."""
        if not running.may_read_grads:
            return False
        grads = self._grads_behind(running, origin)
        checks = checked(grads)
        were_all_read = None not in map(checks.is_nonzero, range(len(grads)))
        return were_all_read and not checks.found()

    def _grads_behind(self, running: BackwardPass, origin: Origin) -> list[Tensor | None]:
        """Return the .grad of each input that the origin's NaN or Inf reaches."""
        evidence = running.evidence
        held = [subject.held for subject in evidence.subjects] or evidence.graph.leaves()
        return [grad_of(held[index]) for index in origin.inputs]

    def _harm(self, running: BackwardPass, origins: list[Origin]) -> Harm:
        """Return how certain it is that the NaN or Inf from these origins does damage."""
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
        """Log whether this step applies the bad gradients of earlier passes, or finds them cleaned.

        If a loss scaler makes the step do nothing, mark it as skipped instead.
        """
        log, due = self.loop.log, []
        for entry, span in log.seen(NonFiniteEntry).items():
            own = [w for w in step.bound if w.number in entry.weights]
            since = step.optimizer_handle.stepped_after if own else log.stepped_after
            # The entry concerns this step if it has some of its weights, or no optimizer has any.
            is_own = bool(own) or not any(
                log.weights[n].record.optimizer for n in entry.weights if n in log.weights
            )
            # A program that only passes over a bad gradient has not cleaned it.
            is_fresh = entry.harm is Harm.UNLESS_SKIPPED or span.last_pass == log.passes
            if is_own and span.last_pass > since and entry.harm is not Harm.SURE:
                due.append((entry, is_fresh))
        if due:
            has_bad_grads = bool(checked(map(grad_of, optimizers.held_by(step.optimizer))).found())
            step.is_skipped = has_bad_grads and _is_told_to_skip(step)
            if step.is_skipped:
                return
            for entry, is_fresh in due:
                if has_bad_grads or is_fresh:
                    yield MetByStep(entry, has_bad_grads)
        self._last_step = frames.calling_line()

    def at_end(self, has_died: bool) -> Iterator[LogEntry]:
        """Log a dropped loss, or a NaN that the last step put into the weights.

        No later pass has seen these.
        """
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
        bad = [weights[index] for index, holds in found.items() if holds & Holds.NAN]
        if bad:
            verdict = failures.in_weights(weights, bad, self._site_of_last_step())
            yield InWeights(verdict)

    def _dropped_loss(self, recorder: C.Recorder | None, has_died: bool) -> Iterator[LogEntry]:
        """Log a loss that is not finite and that no pass has used.

        A program may test its loss, and then skip the pass or stop.
        """
        if recorder and frameworks.passes_tensors(recorder):  # see frameworks.is_inferring_shapes
            return
        if recorder and (origin := finite.dropped_loss(recorder, has_died)):
            subjects = list(self.loop.roster.everything().values())
            verdict = failures.of_dropped_loss(origin, subjects, self._site_of_last_step())
            yield NonFiniteEntry(verdict.stripped())

    def _trained_subjects(self) -> list[Subject]:
        """Return the weights that a pass has reached.

        The others are left out, since packed 4-bit weights only look like floats.
        """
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
        """Report the first NaN or Inf that was applied or left in .grad.

        If there is none, report overflows that made a scaler skip too many steps, or else a NaN in
        the final weights.
        """
        spans = log.seen(NonFiniteEntry)
        found = _applied(log) + [s for s in spans if _is_left_in_grad(log, s)]
        if found:
            first = min(spans[each].first_pass for each in found)
            for entry in dict.fromkeys(found):
                if spans[entry].first_pass == first:
                    verdict = log.dated(entry.verdict, spans[entry])
                    behind = log.identities(entry.weights) if log.is_predicted else []
                    draft.fail(verdict, behind)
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
    """Return whether a loss scaler is in charge of this step, and so will have it skipped.

    A scaler calls a fused optimizer, or one that takes the scaler, even for a bad step.
    """
    has_flag = getattr(step.optimizer, "found_inf", None) is not None
    return has_flag or frames.is_called_by_scaler()


def _applied(log: Log) -> list[NonFiniteEntry]:
    """Return the entries whose NaN or Inf is in the loss or the weights, or that a step used."""
    sure = [each for each in log.seen(NonFiniteEntry) if each.harm is Harm.SURE]
    return sure + [met.entry for met in log.seen(MetByStep) if met.was_applied]


def _is_left_in_grad(log: Log, entry: NonFiniteEntry) -> bool:
    """Return whether the entry's NaN or Inf was in .grad, and no later step found it cleaned."""
    cleaned = log.seen(MetByStep).get(MetByStep(entry, was_applied=False))
    is_cleaned = cleaned and cleaned.last_pass >= log.seen(NonFiniteEntry)[entry].last_pass
    return entry.harm is Harm.UNLESS_CLEANED and not is_cleaned


def _passes_without_step(log: Log, entry: NonFiniteEntry, span: Span) -> int:
    """Return how many passes ran from the last step up to the entry's last overflow.

    Return 0 if they are few enough for a scaler that is only finding its scale.
    """
    stepped = [w for n in entry.weights if (w := log.weights.get(n)) and w.record.optimizer]
    after = max((weight.stepped_after for weight in stepped), default=log.stepped_after)
    steps = max((weight.steps for weight in stepped), default=log.steps)
    if steps:
        patience = _SKIPS_AFTER_A_STEP * after // steps  # there may be several passes to a step
    elif log.has_ended:
        patience = 1
    else:
        patience = _SKIPS_AT_THE_START
    passes = span.last_pass - after
    return passes if passes >= patience else 0
