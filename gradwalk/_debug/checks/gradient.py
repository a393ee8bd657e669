"""Check that each weight gets a gradient, and that it is still there when the optimizer steps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import frozen as frozen_rules
from gradwalk._debug.causes.rules import reached, stand_ins, unknown, updates, zeros
from gradwalk._debug.causes.verdict import IDLE, REACHED, Verdict, at
from gradwalk._debug.checks.check import BackwardPass, Check, Loop, OptimizerStep
from gradwalk._debug.checks.errors import Raised
from gradwalk._debug.checks.non_finite import NonFiniteEntry
from gradwalk._debug.checks.outside import Outside
from gradwalk._debug.checks.update import Movement
from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import (
    Condition,
    Grad,
    Holding,
    Log,
    LogEntry,
    Outcome,
    Role,
    Span,
    Streak,
    WeightLog,
)
from gradwalk._debug.log.weight import Weight
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.report.names import counted
from gradwalk._walk.load import C

#: A late fault counts as established, for on_finding and --fail-fast, after this many steps.
_STEPS_TO_ESTABLISH = 8
#: Zeros count as lasting after this many steps, and so do passes that no step follows.
_LEAST_STEPS = 10
#: The share of a run's passes that must lack a step before that is a fault. Fewer may be an
#: analysis that follows the training.
_LEAST_SHARE = 0.25

Outcomes = dict[Outcome, Span]


@dataclasses.dataclass(frozen=True)
class Unstepped(LogEntry):
    """Passes like those that trained a weight still reach it, but its optimizer no longer steps."""

    weight: int


@dataclasses.dataclass(frozen=True)
class LeftBehind(LogEntry):
    """Another optimizer has stepped some of the weights that this one stepped before."""

    optimizer: int


@dataclasses.dataclass(frozen=True)
class NeedsNoPass(LogEntry):
    """An optimizer that is not torch's has stepped with no backward pass, as Gauss-Newton does."""

    optimizer: int


@dataclasses.dataclass(frozen=True)
class MadePlain(LogEntry):
    """All that the model keeps of this parameter is a cast that was made outside its forward."""

    weight: int
    site: Site


@dataclasses.dataclass(frozen=True)
class CutOff(LogEntry):
    """A pass was cut off from a weight that no optimizer holds, and that earlier passes reached."""

    weight: int
    verdict: Verdict


class Gradient(Check):
    """Gives each weight its first verdict, which later checks may overrule.

    The Session records the outcome of each step. These hooks only add to that.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        #: For the signature of each graph since the last step, whether it ran in train mode.
        self._passes: dict[int, bool] = {}
        #: The same, for the passes that a step has followed.
        self._trained: dict[int, bool] = {}
        self._unregistered: set[Weight] = set()

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Log parameters that a cast has made plain tensors, and weights that lack their step."""
        for index, weight in enumerate(running.bound):
            if weight.role is Role.UNREGISTERED and weight not in self._unregistered:
                self._unregistered.add(weight)
                case = Case(running.evidence, index)
                use = case.op(case.history.first_use) if case.history else None
                if use and use.kind == C.OpKind.REARRANGE and use.site.module is None:
                    yield MadePlain(weight.number, use.site.stripped())
        if self.loop.observer:
            signature = self.loop.observer.signature
            self._passes[signature] = all(model.training for model in running.evidence.models)
            if self._trained.get(signature) == self._passes[signature]:
                yield from (Unstepped(w.number) for w in running.bound if _lacks_step(w))

    def before_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        """Remember which graphs a step follows, and log an optimizer that needs no pass."""
        self._trained, self._passes = self._trained | self._passes, {}
        reached = (self.loop.log.weights[weight.number].was_reached for weight in step.bound)
        if not (optimizers.is_torchs(step.optimizer) or any(reached)):
            yield NeedsNoPass(step.optimizer_handle.number)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Add each weight's verdict to the report, and say which weights could not be judged."""
        judge = _WeightJudge(log)
        waiting = []
        # A loop that was stopped by an error has not shown what it would have trained.
        is_cut_short = bool(log.seen(Raised)) and not log.is_predicted
        for number, weight in log.weights.items():
            record = weight.record
            if not weight.outcomes:
                needs_no_pass = NeedsNoPass(record.optimizer or 0) in log.seen(NeedsNoPass)
                if needs_no_pass or (is_cut_short and record.role is not Role.UNREGISTERED):
                    continue
            if verdict := judge.verdict(number, weight):
                draft.add(record.identity, verdict)
            if number in judge.too_early:
                waiting.append(record.identity)
        if names := draft.summary(waiting):
            draft.missing.append(
                f"The optimizer of {names} took no step, so {counted(len(waiting), 'parameter')} "
                "could not be judged. Check that its step() is called, or let the loop run until "
                "it is."
            )
        if names := draft.summary(log.identities(judge.undiagnosed)):
            draft.missing.append(
                f"The last steps gave {names} no gradient, and no trace shows why. Trace every "
                "step, with `--steps all` or steps=None."
            )


def _lacks_step(weight: Weight) -> bool:
    """Return whether passes have reached an optimizer's weight unusually long without a step."""
    unapplied = weight.streaks().get(Condition.UNAPPLIED, Streak())
    return weight.optimizer_handle is not None and unapplied.length > 2 * unapplied.longest


class _WeightJudge:
    """Gives each weight its verdict, from the judged steps and from what held at the end."""

    def __init__(self, log: Log) -> None:
        self._log, self._movement = log, Movement(log)
        #: The weights whose optimizer may have yet to take its first step.
        self.too_early: set[int] = set()
        #: The weights whose gradient has stopped, with no trace that shows why.
        self.undiagnosed: set[int] = set()
        parameters = {
            n: w.record for n, w in log.weights.items() if w.record.role is Role.PARAMETER
        }
        unheld = [n for n, each in parameters.items() if each.is_trainable and not each.optimizer]
        self._has_unheld = bool(unheld)
        # If weights learn that no optimizer is seen to hold, it is unknown which others should.
        self._moves_unheld = any(
            self._movement.has_moved(n) for n in unheld if log.weights[n].was_reached
        )
        self._by_optimizer = collections.defaultdict[int, list[WeightLog]](list)
        for weight in log.weights.values():
            if weight.record.optimizer:
                self._by_optimizer[weight.record.optimizer].append(weight)
        # Whether a weight that no optimizer holds is taken to be left untrained on purpose.
        self._excuses_unheld = bool(self._by_optimizer) and not (
            log.is_model_given or self._moves_unheld
        )
        self._cuts = collections.defaultdict[int, dict[Verdict, Span]](dict)
        for cut, span in log.seen(CutOff).items():
            self._cuts[cut.weight][cut.verdict] = span
        self._with_values = self._optimizers_with_any(
            lambda weight: any(outcome.grad >= Grad.UNREAD for outcome in weight.outcomes)
        )
        self._with_trainable = self._optimizers_with_any(
            lambda weight: not weight.streak(Condition.FROZEN).is_for_good()
        )
        self._in_use = self._optimizers_with_any(
            lambda weight: not (weight.streak(Condition.FROZEN).length or _starving(weight).length)
        )
        self._with_moving = self._optimizers_with_any(
            lambda weight: weight.was_reached and not weight.streak(Condition.STILL).is_for_good()
        )

    def _optimizers_with_any(self, test: Callable[[WeightLog], bool]) -> set[int | None]:
        """Return the numbers of the optimizers that hold some weight which passes the test."""
        return {number for number, own in self._by_optimizer.items() if any(map(test, own))}

    def verdict(self, number: int, weight: WeightLog) -> Verdict | None:
        """Return the verdict on a weight, or None if nothing can be said about it."""
        record = weight.record
        latest = weight.since_step.verdict if weight.since_step else None
        if (
            latest
            and latest.variant is Rule.OPAQUE_NODE
            and self._excuses_unheld
            and latest.cause is Cause.ZERO_GRADIENT
        ):
            # Its zeros may be due to a factor that starts at zero, and that is left untrained too.
            latest = REACHED
        verdict: Verdict | None
        if latest and latest.is_sound and not record.optimizer:
            verdict = self._unheld(number, weight, latest)
        elif weight.outcomes:
            verdict = self._over_steps(number, weight)
        elif record.optimizer and record.is_trainable and not self._log.is_predicted:
            verdict = self._with_no_judged_step(number, weight, latest)
        else:
            verdict = latest
        if verdict is None or verdict.cause is Cause.FROZEN:
            return verdict
        if verdict.status == "reachable":
            # An audit is about the model, and not about what else its optimizers train.
            is_foreign = record.role is Role.LOOSE and self._log.is_predicted and verdict.is_sound
            return None if is_foreign else verdict
        if record.role is Role.LOOSE:
            return stand_ins.as_orphan(verdict, self._has_unheld)
        is_untrained = self._excuses_unheld and not record.optimizer
        return dataclasses.replace(verdict, is_untrained=verdict.is_untrained or is_untrained)

    def _with_no_judged_step(
        self, number: int, weight: WeightLog, latest: Verdict | None
    ) -> Verdict | None:
        """Return the verdict on an optimizer's weight, none of whose steps was judged in full.

        `latest` is the verdict of the passes since its last step.
        """
        if weight.steps:  # all of them were only observed
            if weight.streak(Condition.FED).length:
                return REACHED
            if latest and not latest.is_sound:
                return latest
            return None
        if not weight.was_reached:
            if latest is None:
                return None
            # An optimizer may rightly never step, beside others that do.
            return dataclasses.replace(latest, is_untrained=bool(self._log.steps))
        if weight.ticks < _LEAST_STEPS:
            if self._log.steps:
                self.too_early.add(number)
            return latest
        if weight.record.optimizer not in self._with_moving and not self._log.seen(NonFiniteEntry):
            return dataclasses.replace(updates.never_stepped(), so_far=not self._log.has_ended)
        return latest

    def _unheld(self, number: int, weight: WeightLog, arrival: Verdict) -> Verdict:
        """Return the verdict on a weight that a gradient has reached and no optimizer holds."""
        log, idle = self._log, weight.streak(Condition.IDLE)
        if self._cuts[number] and not idle.length:  # a custom Function may pass it no gradient
            idle = weight.streak(Condition.EMPTY)
        if idle.is_for_good() and (self._movement.has_moved(number) or not log.steps):
            return self._when_idle(number, weight, idle)
        zeroed = weight.since_step.zeroed_at if weight.since_step else None
        if zeroed and weight.streak(Condition.EMPTY).is_for_good(_LEAST_STEPS):
            return zeroed
        if self._movement.has_moved(number):
            return arrival
        if weight.record.role is Role.UNREGISTERED:
            for cast in log.seen(MadePlain):
                if cast.weight == number:
                    return updates.made_plain(cast.site)
            return updates.unregistered()
        if not log.steps:
            return arrival
        if self._moves_unheld and weight.record.is_half:
            return arrival.noting(updates.MAY_BE_ROUNDED)
        return updates.not_held(log.shown_step(weight.first_step))

    def _when_idle(self, number: int, weight: WeightLog, idle: Streak) -> Verdict:
        """Return the verdict on a weight that is updated by hand, and that passes no longer reach.

        There are no steps for such a weight, so this counts passes.
        """
        last = self._log.passes - idle.length
        until = f"It had a gradient until backward pass {last:,}, and none since."
        cuts = [verdict for verdict, span in self._cuts[number].items() if span.last_pass > last]
        if cuts and weight.record.is_trainable:
            return cuts[-1].noting(until)
        return _stopped(until)

    def _over_steps(self, number: int, weight: WeightLog) -> Verdict:
        """Return the verdict on a weight from the outcomes of its judged steps."""
        log = self._log
        if log.is_predicted:
            return next(iter(weight.outcomes)).arrival.verdict
        outcomes = {o: span for o, span in weight.outcomes.items() if not _is_frozen(o)}
        if not outcomes:
            return next(reversed(weight.outcomes)).arrival.verdict
        fed = {o: span for o, span in outcomes.items() if self._is_fed(weight, o)}
        missed = {o: span for o, span in outcomes.items() if o not in fed}
        if any(outcome.grad >= Grad.UNREAD for outcome in fed):
            return self._when_stopped(number, weight) or _when_fed(weight, missed)
        verdict = self._when_empty(number, weight, fed) if fed else _most_telling(missed)
        newest = max(outcomes, key=lambda outcome: outcomes[outcome].last)
        # A step that was not traced may have found only what an earlier phase had left.
        if fed and newest in missed:
            miss = _most_telling(missed)
            if miss.is_cut:
                verdict = miss
        awaits_factor = newest.awaits_factor
        may_be_refuted = verdict.cause in (*IDLE, Cause.UNDETERMINED, None) or verdict.so_far
        # If weights share one flat tensor, the gradient that the observer saw may be another's.
        is_shared = any(outcome.is_shared for outcome in outcomes)
        was_seen_fed = weight.streak(Condition.FED).times > 0 and not is_shared
        if (may_be_refuted or awaits_factor) and was_seen_fed:
            return self._when_stopped(number, weight) or _when_fed(weight, missed)
        if awaits_factor:
            return REACHED.noting(reached.AWAITS_FACTOR)
        if verdict.cause in IDLE or verdict.so_far:
            return dataclasses.replace(verdict, so_far=not log.has_ended)
        return verdict

    def _is_fed(self, weight: WeightLog, outcome: Outcome) -> bool:
        """Return whether a pass reached the weight for this step, or its .grad was set by hand."""
        verdict = outcome.arrival.verdict
        if verdict.is_sound or outcome.grad is not Grad.VALUES:
            return verdict.is_sound
        # Its .grad was set by hand, unless an earlier pass or another rank has filled it.
        return not weight.was_reached and not (self._log.ranks > 1 and verdict.is_cut)

    def _when_empty(self, number: int, weight: WeightLog, fed: Outcomes) -> Verdict:
        """Return the verdict on a weight that passes reached, but whose .grad was None or zeros.

        `fed` has the outcomes of the steps that found it so.
        """
        record, first = weight.record, min(span.first for span in fed.values())
        if self._movement.has_moved(number) and not any(o.is_read_by_step for o in fed):
            return REACHED
        had_values = [o for o in fed if o.arrival.grad is Grad.VALUES]
        suspect = next((o.arrival.suspect for o in fed if o.arrival.suspect), None)
        zeroed = next((o.arrival.zeroed_at for o in fed if o.arrival.zeroed_at), None)
        is_lasting = weight.streak(Condition.EMPTY).length >= _LEAST_STEPS
        if record.holding is Holding.SHARE:
            verdict = updates.never_reduced()
        elif record.holding is Holding.MASTER and (
            had_values or all(o.grad is Grad.NONE for o in fed)
        ):
            verdict = updates.not_given_to_master()
        elif had_values:
            verdict = updates.cleared_before_step(had_values[0].cleared_at)
        elif suspect:
            verdict = suspect
        elif zeroed and zeroed.variant is Rule.SATURATED and is_lasting:
            verdict = zeroed
        elif all(outcome.grad is Grad.NONE for outcome in fed):
            verdict = unknown.grad_stayed_none()
        elif record.optimizer not in self._with_values:
            verdict = zeros.at_every_step()
        else:
            notes = [reached.ALL_ZEROS] if weight.ticks >= DEFAULT_STEPS else []
            return REACHED.noting(*notes)
        return dataclasses.replace(verdict, step=first)

    def _when_stopped(self, number: int, weight: WeightLog) -> Verdict | None:
        """Return the verdict on a weight that has stopped learning, or None if it still learns."""
        frozen, starving = weight.streak(Condition.FROZEN), _starving(weight)
        if frozen.length:
            return self._when_frozen(weight, frozen)
        if weight.streak(Condition.UNAPPLIED).is_for_good(1):
            return self._when_unapplied(number, weight)
        if not starving.is_for_good():
            return None
        since = {o: s for o, s in weight.outcomes.items() if s.last >= starving.first_step}
        verdict = self._why_starving(number, weight, since, starving)
        if verdict is None or verdict.is_sound:
            return verdict
        may_pass = starving.length < _STEPS_TO_ESTABLISH and not self._log.has_ended
        verdict = dataclasses.replace(verdict, step=starving.first_step, so_far=may_pass)
        return verdict.noting("It had a gradient at earlier steps, and none since.")

    def _why_starving(
        self, number: int, weight: WeightLog, since: Outcomes, starving: Streak
    ) -> Verdict | None:
        """Return why a weight no longer gets a gradient, or None if nothing is shown to be wrong.

        `since` has the outcomes of the judged steps within the `starving` streak.
        """
        verdicts = [outcome.arrival.verdict for outcome in since]
        last_fed = max((s.last for o, s in since.items() if o.arrival.verdict.is_sound), default=0)
        later = (o.arrival.verdict for o in reversed(since) if since[o].last >= last_fed)
        cut = next((verdict for verdict in later if verdict.is_cut), None)
        if cut:
            return cut
        zeroed = next((o.arrival.zeroed_at for o in since if o.arrival.zeroed_at), None)
        if zeroed:
            return zeroed if starving.is_for_good(_LEAST_STEPS) else None
        reached_ones = {o: span for o, span in since.items() if o.arrival.verdict.is_sound}
        if any(outcome.grad >= Grad.UNREAD for outcome in reached_ones):
            return None  # its optimizer gets the gradient in a way that the observer cannot see
        until = f"It had a gradient until step {starving.first_step - 1:,}, and none since"
        if any(outcome.arrival.grad is not Grad.ZEROS for outcome in reached_ones):
            lost = {o: span for o, span in reached_ones.items() if o.arrival.grad is not Grad.ZEROS}
            verdict = self._when_empty(number, weight, lost)
            if verdict.cause is not None or not any(o.arrival.grad is Grad.ZEROS for o in since):
                return verdict if verdict.cause else None
        if reached_ones:
            return _stopped(f"{until}, other than zeros.")
        idle = next((verdict for verdict in verdicts if verdict.cause in IDLE), None)
        if idle:
            reaches_other_model = any(
                outside.is_model and span.last_pass >= min(s.last_pass for s in since.values())
                for outside, span in self._log.seen(Outside).items()
            )
            is_orphan = weight.record.role is Role.LOOSE and self._has_unheld
            if (reaches_other_model or is_orphan) and weight.record.optimizer not in self._in_use:
                return stand_ins.trains_old_model()
            return _stopped(f"{until}: {idle.cause}{at(idle.site)}.")
        if not any(outcome.arrival.verdict.cause in IDLE for outcome in weight.outcomes):
            self.undiagnosed.add(number)
        return _stopped(f"{until}.")

    def _when_frozen(self, weight: WeightLog, frozen: Streak) -> Verdict:
        """Return the verdict on a weight that learnt and was then frozen.

        That is a fault only if its optimizer has nothing left to train.
        """
        verdicts = [
            outcome.arrival.verdict
            for outcome, span in weight.outcomes.items()
            if _is_frozen(outcome) and span.last >= frozen.first_step
        ]
        if verdicts and weight.record.optimizer not in self._with_trainable:
            verdict = frozen_rules.all_of_optimizer(verdicts[0])
            return dataclasses.replace(verdict, step=frozen.first_step)
        where = at(verdicts[0].site) if verdicts else ""
        return _stopped(f"It learnt until step {frozen.first_step - 1:,}, and was frozen{where}.")

    def _when_unapplied(self, number: int, weight: WeightLog) -> Verdict | None:
        """Return why a weight that passes still reach is no longer stepped, or None if no fault."""
        log, passes = self._log, weight.streak(Condition.UNAPPLIED).length
        # After a NaN or Inf, it may be a loss scaler that skips the steps.
        if not weight.streak(Condition.STILL).length or log.seen(NonFiniteEntry):
            return None
        left = log.seen(LeftBehind).get(LeftBehind(weight.record.optimizer or 0))
        if left and left.last > weight.steps and passes >= DEFAULT_STEPS:
            return updates.dropped_by_new_optimizer(weight.steps + 1)
        unstepped = log.seen(Unstepped).get(Unstepped(number))
        if not (unstepped and unstepped.last_pass > weight.stepped_after):
            return None
        if passes >= max(_LEAST_STEPS, _LEAST_SHARE * log.passes):
            return updates.no_longer_stepped(weight.steps + 1, passes)
        return None


def _is_frozen(outcome: Outcome) -> bool:
    return outcome.arrival.verdict.cause is Cause.FROZEN


def _starving(weight: WeightLog) -> Streak:
    """Return the current streak in which the weight has had no gradient, for whatever reason."""
    streaks = map(weight.streak, (Condition.MISSED, Condition.EMPTY, Condition.IDLE))
    found = next((streak for streak in streaks if streak.length), Streak())
    # Under FSDP1 the observer sees only the flat parameter that contains the weight. So make a
    # streak from the judged steps, if the last of them found a cut and every other came before.
    last, span = max(weight.outcomes.items(), key=lambda pair: pair[1].last, default=(None, None))
    if last and span and not found.length and last.is_shared and last.arrival.verdict.is_cut:
        is_first_cut = all(s.last < span.first for o, s in weight.outcomes.items() if o != last)
        if is_first_cut:
            return Streak(weight.steps + 1 - span.first, first_step=span.first)
    return found


def _stopped(note: str) -> Verdict:
    """Return a verdict that is no fault, with a note on how the weight stopped learning."""
    return dataclasses.replace(REACHED, has_stopped=True).noting(note)


def _when_fed(weight: WeightLog, missed: Outcomes) -> Verdict:
    """Return the verdict on a weight that gets a gradient, with a note if some steps missed it."""
    miss = _most_telling(missed) if missed else None
    # Zeros at the first step are how a weight behind a zero factor begins, as in LoRA.
    if miss is None or (miss.variant is Rule.OPAQUE_NODE and miss.step == 1):
        return REACHED
    conditions = (Condition.MISSED, Condition.EMPTY)
    misses = sum(weight.streak(condition).times for condition in conditions)
    steps = weight.ticks - weight.streak(Condition.FROZEN).times
    if not 0 < misses < steps:
        return REACHED
    return REACHED.noting(
        f"Reached in only {steps - misses:,} of {steps:,} steps; in the others: "
        f"{miss.cause}{at(miss.site)}."
    )


def _most_telling(missed: Outcomes) -> Verdict:
    """Return the least vague verdict of these outcomes, dated at the first of their steps."""
    best = min(
        missed, key=lambda outcome: (outcome.arrival.verdict.vagueness, missed[outcome].first)
    )
    first = min(span.first for span in missed.values())
    return dataclasses.replace(best.arrival.verdict, step=first)
