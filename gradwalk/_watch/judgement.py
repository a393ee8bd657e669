"""The verdict on a parameter, from its history over a loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from gradwalk._causes.rules import reached, stand_ins, unapplied, unknown, zeros
from gradwalk._causes.verdict import REACHED, Verdict, at
from gradwalk._report.finding import Cause
from gradwalk._watch.parameter_history import ParameterHistory

#: With every step watched, a gradient counts as gone for good after this many steps without one.
_STEPS_TO_BE_GONE = 3


class Judge:
    """`judges_unheld` fails a parameter that is neither optimised nor reached, as a teacher's."""

    def __init__(
        self,
        histories: Sequence[ParameterHistory],
        steps: int | None,
        any_step: bool,
        steps_in_backward: bool,
        judges_unheld: bool,
    ) -> None:
        self._steps, self._any_step, self._steps_in_backward = steps, any_step, steps_in_backward
        self._excuses_unheld = not judges_unheld and any(h.is_held for h in histories)
        self._has_unheld = any(not h.is_held and h.is_trainable for h in histories)
        self._has_masters = self._has_unheld and any(map(_is_master, histories))

    def waits(self, history: ParameterHistory) -> bool:
        """Whether others have stepped, and the turn of its own optimizer never came."""
        has_no_turn = self._steps_in_backward and not history.ever_reached
        is_due = history.is_held and history.is_trainable and not has_no_turn
        return self._any_step and is_due and not history.score.steps

    def verdict(self, history: ParameterHistory) -> Verdict | None:
        """None for a tensor that is no parameter, or on which nothing can be said."""
        if self._has_masters and _is_master(history):
            return None
        if history.earlier_failure:
            return history.earlier_failure
        if not history.is_held and history.ever_reached and self._any_step:
            if self._has_masters:
                return REACHED.noting(unapplied.MASTERS)
            return unapplied.not_held(history.next_step)
        verdict = _over_steps(history, self._steps)
        if verdict is None or verdict.status == "reachable" or verdict.cause is Cause.FROZEN:
            return verdict
        if self.waits(history):
            return None
        if history.model is None:
            return stand_ins.as_orphan(verdict, self._has_unheld)
        return dataclasses.replace(
            verdict, is_untrained=self._excuses_unheld and not history.is_held
        )


def failure_in_phase(history: ParameterHistory, steps: int | None) -> Verdict | None:
    """Call before its score is cleared for a new phase of training."""
    verdict = history.earlier_failure or _over_steps(history, steps)
    return verdict if verdict and verdict.cause not in (None, Cause.FROZEN) else None


def _is_master(history: ParameterHistory) -> bool:
    """Never in the model or its graph, yet stepped, with gradients that are set by hand."""
    is_outside = history.model is None and history.is_from_start and not history.ever_reached
    return is_outside and history.score.steps_reached > 0


def _over_steps(history: ParameterHistory, steps: int | None) -> Verdict | None:
    score = history.score
    if score.steps_reached:
        return _when_reached(history, steps)
    if history.turn.reached and score.steps < (steps or 1):
        return REACHED
    if score.awaits_factor:
        return REACHED.noting(reached.AWAITS_FACTOR)
    if history.miss is None and history.left_out and score.steps and history.is_trainable:
        return unapplied.left_out()
    return history.miss


def _when_reached(history: ParameterHistory, steps: int | None) -> Verdict:
    score = history.score
    if not score.had_values:
        if score.cut_at_step:  # what another optimizer's pass had left there was cleared
            return score.cut_at_step
        if score.arrived:
            return unapplied.cleared_before_step(score.first_step)
        if score.awaits_factor:
            return REACHED.noting(reached.AWAITS_FACTOR)
        if score.suspect:
            return dataclasses.replace(score.suspect, step=score.first_step)
        if not score.had_grad:
            return dataclasses.replace(unknown.grad_stayed_none(), step=score.first_step)
        if not score.others_had_values:
            return dataclasses.replace(zeros.at_every_step(), step=score.first_step)
        if score.steps >= _STEPS_TO_BE_GONE:
            return REACHED.noting(reached.ALL_ZEROS)
    if steps is None:
        if score.cleared_steps >= _STEPS_TO_BE_GONE:
            return unapplied.cleared_before_step(history.next_step - score.cleared_steps)
        if history.unapplied_passes >= _STEPS_TO_BE_GONE:
            return unapplied.dropped_by_new_optimizer(history.next_step)
        # A cut that comes and goes is part of a schedule, so this must outlast the earlier gaps.
        if score.cut_in_gap and score.gap >= 2 * score.longest_gap + _STEPS_TO_BE_GONE:
            return score.cut_in_gap.noting("It had a gradient at earlier steps, and none since.")
    if score.miss and score.steps_reached < score.steps and not _is_start_up(score.miss):
        return REACHED.noting(
            f"Reached in only {score.steps_reached:,} of {score.steps:,} steps; in the others: "
            f"{score.miss.cause}{at(score.miss.site)}."
        )
    return REACHED


def _is_start_up(miss: Verdict) -> bool:
    """Zeros at the first step are how a weight behind a zero factor begins, as in LoRA."""
    return miss.variant == zeros.FROM_OPAQUE_NODE and miss.step == 1
