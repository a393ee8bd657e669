"""Does each weight get a gradient, and is that still there when its optimizer steps?"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from torch.optim import Optimizer

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import reached, stand_ins, unknown, updates, zeros
from gradwalk._debug.causes.verdict import IDLE, REACHED, Verdict, at
from gradwalk._debug.checks.check import Check, Loop, Pass, Step
from gradwalk._debug.checks.errors import Raised
from gradwalk._debug.checks.update import Movement
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Grad, Holding, Log, Outcome, Role, Sighting, Span, WeightLog
from gradwalk._debug.log.weight import Holder, Weight, grad_of
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.report.names import counted
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.load import C

#: With every step watched, a gradient counts as gone for good after this many steps without one.
_STEPS_TO_BE_GONE = 3

Outcomes = Mapping[Outcome, Span]


@dataclasses.dataclass(frozen=True)
class FedLater(Sighting):
    """A later look has found what the watched steps lacked."""

    weight: int


@dataclasses.dataclass(frozen=True)
class LeftBehind(Sighting):
    """Another optimizer has stepped some of the weights that this one stepped before."""

    optimizer: int


@dataclasses.dataclass(frozen=True)
class NeedsNoPass(Sighting):
    """It is none of torch's, and has stepped with no backward pass, as Gauss-Newton does."""

    optimizer: int


@dataclasses.dataclass(frozen=True)
class MadePlain(Sighting):
    """All that the model keeps of this parameter is a cast that was made outside its forward."""

    weight: int
    site: Site


@dataclasses.dataclass(frozen=True)
class CutOff(Sighting):
    """No optimizer holds it, and passes have reached it before."""

    weight: int
    verdict: Verdict


class Gradient(Check):
    """The Session records the outcomes. These hooks only add to them."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._idle: set[Weight] = set()  # no pass has used them
        self._emptied: set[Weight] = set()  # reached, and yet with nothing in .grad at the step
        self._unregistered: set[Weight] = set()

    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        for index, weight in enumerate(running.bound):
            if weight.role is Role.UNREGISTERED and weight not in self._unregistered:
                self._unregistered.add(weight)
                case = Case(running.evidence, index)
                use = case.op(case.history.first_use) if case.history else None
                if use and use.kind == C.OpKind.REARRANGE and use.site.module is None:
                    yield MadePlain(weight.number, use.site.stripped())

    def before_step(self, step: Step) -> Iterator[Sighting]:
        reached = (self.loop.log.weights[weight.number].was_reached for weight in step.bound)
        if not (optimizers.is_torchs(step.optimizer) or any(reached)):
            yield NeedsNoPass(step.holder.number)

    def at_rest(self) -> Iterable[Sighting]:
        log = self.loop.log
        for weight in self.loop.roster.everything() if not log.is_predicted else ():
            outcomes = log.weights[weight.number].outcomes
            if outcomes and all(each.arrival.verdict.cause in IDLE for each in outcomes):
                self._idle.add(weight)
            elif log.weights[weight.number].was_reached and all(
                o.grad < Grad.UNREAD for o in outcomes
            ):
                self._emptied.add(weight)
        return ()

    def later_pass(self, outputs: list[Endpoint]) -> Iterator[Sighting]:
        if bound := self.loop.roster.binding(self._idle):
            facts = C.GraphQuery(outputs).facts([s.value for s in bound.values()], None)
            fed = [w for w, each in zip(bound, facts, strict=True) if each.live and not each.opaque]
            self._idle.difference_update(fed)
            yield from (FedLater(weight.number) for weight in fed)

    def later_step(self, holder: Holder, optimizer: Optimizer) -> Iterable[Sighting]:
        if any(weight.holder is holder for weight in self._emptied):
            tensors = self.loop.roster.stepped_by(holder, optimizer)[1]
            asked = [weight for weight in self._emptied if weight in tensors]

            def note(checks: C.ValueChecks) -> Iterator[Sighting]:
                fed = [weight for index, weight in enumerate(asked) if checks.is_nonzero(index)]
                self._emptied.difference_update(fed)
                yield from (FedLater(weight.number) for weight in fed)

            self.loop.batch.add(C.ValueChecks([grad_of(tensors[w]) for w in asked]), note)
        return ()

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        judge, waiting = _Judge(log), []
        # A loop that was stopped by an error has not shown what it would have trained.
        is_cut_short = bool(log.seen(Raised)) and not log.is_predicted
        for number, weight in log.weights.items():
            is_unregistered = weight.record.role is Role.UNREGISTERED
            if is_cut_short and not (weight.outcomes or is_unregistered):
                continue
            needs_no_pass = NeedsNoPass(weight.record.optimizer or 0) in log.seen(NeedsNoPass)
            if needs_no_pass and not weight.outcomes:
                continue
            if log.steps and weight.record.optimizer and not weight.outcomes:
                waiting += [weight.record.identity] * weight.record.is_trainable
                if weight.record.is_trainable and not weight.was_reached:
                    continue
            if verdict := judge.verdict(number, weight):
                draft.add(weight.record.identity, verdict)
        if names := draft.summary(waiting):
            draft.missing.append(
                f"The optimizer of {names} took no step, so {counted(len(waiting), 'parameter')} "
                "could not be judged. Check that its step() is called, or let the loop run until "
                "it is."
            )


class _Judge:
    def __init__(self, log: Log) -> None:
        self._log, self._movement = log, Movement(log)
        parameters = {
            n: w.record for n, w in log.weights.items() if w.record.role is Role.PARAMETER
        }
        unheld = [n for n, each in parameters.items() if each.is_trainable and not each.optimizer]
        self._has_unheld = bool(unheld)
        # If weights learn that no optimizer is seen to hold, it is unknown which others should.
        self._moves_unheld = any(
            self._movement.has_moved(n) for n in unheld if log.weights[n].was_reached
        )
        has_held = any(weight.record.optimizer for weight in log.weights.values())
        self._excuses_unheld = has_held and not (log.is_model_given or self._moves_unheld)
        self._cuts = collections.defaultdict[int, dict[Verdict, Span]](dict)
        for cut, span in log.seen(CutOff).items():
            self._cuts[cut.weight][cut.verdict] = span
        self._with_values = {
            weight.record.optimizer
            for weight in log.weights.values()
            if any(outcome.grad >= Grad.UNREAD for outcome in weight.outcomes)
        }

    def verdict(self, number: int, weight: WeightLog) -> Verdict | None:
        """None for a weight on which nothing can be said."""
        record, latest = weight.record, weight.since_step and weight.since_step.verdict
        if latest and latest.variant is Rule.OPAQUE_NODE and self._excuses_unheld:
            # Its zeros may be due to a factor that starts at zero, and is left out as it is.
            latest = REACHED if latest.cause is Cause.ZERO_GRADIENT else latest
        if latest and latest.is_sound and not record.optimizer:
            verdict: Verdict | None = self._unheld(number, weight, latest)
        else:
            verdict = self._over_phases(number, weight) if weight.outcomes else latest
        if verdict is None or verdict.cause is Cause.FROZEN:
            return verdict
        if verdict.status == "reachable":
            # An audit is about the model, and not about what else its optimizers train.
            is_foreign = record.role is Role.LOOSE and self._log.is_predicted and verdict.is_sound
            return None if is_foreign else verdict
        if record.role is Role.LOOSE:
            return stand_ins.as_orphan(verdict, self._has_unheld)
        is_untrained = self._excuses_unheld and not record.optimizer
        return dataclasses.replace(verdict, is_untrained=is_untrained)

    def _unheld(self, number: int, weight: WeightLog, arrival: Verdict) -> Verdict:
        log, arrival = self._log, self._when_cut_off(weight, self._cuts[number]) or arrival
        if self._movement.has_moved(number):
            return arrival
        if weight.record.role is Role.UNREGISTERED:
            casts = (each.site for each in log.seen(MadePlain) if each.weight == number)
            return next(map(updates.made_plain, casts), updates.unregistered())
        if not log.steps:
            return arrival
        if self._moves_unheld and weight.record.is_half:
            return arrival.noting(updates.MAY_BE_ROUNDED)
        last = max((span.last for span in weight.outcomes.values()), default=0)
        return updates.not_held(log.shown_step(last + 1))

    def _when_cut_off(self, weight: WeightLog, cuts: Mapping[Verdict, Span]) -> Verdict | None:
        """As `_when_stopped`, where there are only passes to count."""
        if not (cuts and weight.record.is_trainable):
            return None
        verdict, span = max(cuts.items(), key=lambda cut: cut[1].last_pass)
        last = weight.last_pass
        longest_pause = max(0, last - min(each.first_pass for each in cuts.values()))
        if span.last_pass < last or not _is_for_good(self._log.passes - last, longest_pause):
            return None
        return verdict.noting(f"It had a gradient until backward pass {last:,}, and none since.")

    def _over_phases(self, number: int, weight: WeightLog) -> Verdict:
        """What it learnt in one phase says nothing of the loss that the next one has."""
        verdict = REACHED
        for phase in sorted({outcome.phase for outcome in weight.outcomes}):
            if verdict.cause not in (None, Cause.FROZEN):
                break
            outcomes = {o: span for o, span in weight.outcomes.items() if o.phase == phase}
            thawed = {
                o: s for o, s in outcomes.items() if o.arrival.verdict.cause is not Cause.FROZEN
            }
            verdict = self._over_steps(number, weight, thawed or outcomes)
        return verdict

    def _over_steps(self, number: int, weight: WeightLog, outcomes: Outcomes) -> Verdict:
        log = self._log
        if log.is_predicted:
            return next(iter(outcomes)).arrival.verdict
        fed = {o: span for o, span in outcomes.items() if self._is_fed(weight, o)}
        missed = {o: span for o, span in outcomes.items() if o not in fed}
        if any(outcome.grad >= Grad.UNREAD for outcome in fed):
            return self._when_fed(weight, fed, missed)
        if max(outcomes, key=lambda outcome: outcomes[outcome].last).awaits_factor:
            return REACHED.noting(reached.AWAITS_FACTOR)
        verdict = self._when_empty(number, weight, fed) if fed else _most_telling(missed)
        if verdict.cause in IDLE or (verdict.cause and verdict.so_far):
            # An optimizer passes over a .grad that is None, so only a gradient can have moved it.
            is_passed_over = all(o.grad is Grad.NONE and o.is_read_by_step for o in outcomes)
            has_begun = is_passed_over and self._movement.has_begun_to_move(number)
            if has_begun or FedLater(number) in log.seen(FedLater):
                return REACHED.noting(reached.LATER)
            return dataclasses.replace(verdict, so_far=not log.has_ended)
        return verdict

    def _is_fed(self, weight: WeightLog, outcome: Outcome) -> bool:
        verdict = outcome.arrival.verdict
        if verdict.is_sound or outcome.grad is not Grad.VALUES:
            return verdict.is_sound
        # Its .grad was set by hand, unless an earlier pass or another rank has filled it.
        return not weight.was_reached and not (self._log.ranks > 1 and verdict.is_cut)

    def _when_empty(self, number: int, weight: WeightLog, fed: Outcomes) -> Verdict:
        """Passes reached it, and no step found anything in its .grad."""
        record, first = weight.record, min(span.first for span in fed.values())
        if self._movement.has_moved(number) and not any(o.is_read_by_step for o in fed):
            return REACHED
        had_values = [o for o in fed if o.arrival.grad is Grad.VALUES]
        suspect = next((o.arrival.suspect for o in fed if o.arrival.suspect), None)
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
        elif all(outcome.grad is Grad.NONE for outcome in fed):
            verdict = unknown.grad_stayed_none()
        elif record.optimizer not in self._with_values:
            verdict = zeros.at_every_step()
        else:
            return REACHED.noting(*[reached.ALL_ZEROS] * (_times(fed) >= _STEPS_TO_BE_GONE))
        return dataclasses.replace(verdict, step=first)

    def _when_fed(self, weight: WeightLog, fed: Outcomes, missed: Outcomes) -> Verdict:
        if self._log.watches_all and (stopped := self._when_stopped(weight, fed, missed)):
            return stopped
        miss = _most_telling(missed) if missed else None
        # Zeros at the first step are how a weight behind a zero factor begins, as in LoRA.
        if miss is None or (miss.variant is Rule.OPAQUE_NODE and miss.step == 1):
            return REACHED
        last, end = (max(span.last for span in each.values()) for each in (fed, missed))
        since = f", and in none since step {last:,}" * (end - last >= _STEPS_TO_BE_GONE)
        return REACHED.noting(
            f"Reached in only {_times(fed):,} of {_times(fed) + _times(missed):,} steps{since}; in "
            f"the others: {miss.cause}{at(miss.site)}."
        )

    def _when_stopped(self, weight: WeightLog, fed: Outcomes, missed: Outcomes) -> Verdict | None:
        applied = [span for outcome, span in fed.items() if outcome.grad >= Grad.UNREAD]
        last, end = (max(s.last for s in spans) for spans in (applied, weight.outcomes.values()))
        left = self._log.seen(LeftBehind).get(LeftBehind(weight.record.optimizer or 0))
        if left and left.last_pass > weight.stepped_after and weight.since_step:
            has_waited = self._log.passes - left.last_pass >= _STEPS_TO_BE_GONE
            if has_waited and weight.since_step.verdict.is_sound:
                return updates.dropped_by_new_optimizer(end + 1)
        if not _is_for_good(end - last, max(applied, key=lambda span: span.times).longest_pause):
            return None
        for outcome, span in (*fed.items(), *missed.items()):
            verdict = outcome.arrival.verdict
            if span.last <= last or not weight.record.is_trainable:
                continue
            if verdict.is_cut:
                verdict = dataclasses.replace(verdict, step=max(span.first, last + 1))
                return verdict.noting("It had a gradient at earlier steps, and none since.")
            if outcome.arrival.grad >= Grad.UNREAD and outcome.is_read_by_step:
                cleared = updates.cleared_before_step(outcome.cleared_at)
                return dataclasses.replace(cleared, step=last + 1, so_far=False)
        return None


def _is_for_good(pause: int, longest_before: int) -> bool:
    """A cut that comes and goes is part of a schedule, so this must outlast the earlier gaps."""
    return pause >= 2 * longest_before + _STEPS_TO_BE_GONE


def _most_telling(missed: Outcomes) -> Verdict:
    best = min(
        missed, key=lambda outcome: (outcome.arrival.verdict.vagueness, missed[outcome].first)
    )
    return dataclasses.replace(best.arrival.verdict, step=missed[best].first)


def _times(outcomes: Outcomes) -> int:
    return sum(span.times for span in outcomes.values())
