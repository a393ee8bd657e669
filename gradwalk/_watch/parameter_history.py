"""What happened to one parameter over several backward passes and optimizer steps."""

from __future__ import annotations

import dataclasses

from gradwalk._causes.rules import zeros
from gradwalk._causes.verdict import IDLE, Verdict
from gradwalk._evidence.subjects import Identity
from gradwalk._report.finding import Cause
from gradwalk._watch.program import KnownModel, KnownOptimizer

#: How little each cause tells. A cut, which tells most, counts as 0.
_VAGUENESS: dict[Cause | None, int] = {
    cause: n for n, cause in enumerate((*IDLE, Cause.UNDETERMINED), 1)
}


def is_cut(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.cause not in (None, Cause.FROZEN, *_VAGUENESS)


@dataclasses.dataclass
class Turn:
    """What happened since its optimizer's last step."""

    reached: bool = False
    miss: Verdict | None = None  # the most telling failure
    suspect: Verdict | None = None  # may explain why .grad stayed empty or zero, though reached
    was_filled: bool = False  # .grad was not None after some pass
    arrived: bool = False  # ... and had values; only looked at until it has had some
    has_grad: bool = False  # .grad was not None at the step
    has_values: bool = False  # ... nor all zeros
    is_unread: bool = False  # .grad could not be read, and gets the benefit of the doubt
    was_zero_factor: bool = False  # some weight that learns was all zeros at the step

    @property
    def has_opaque_zeros(self) -> bool:
        return any(v and v.variant == zeros.FROM_OPAQUE_NODE for v in (self.miss, self.suspect))


@dataclasses.dataclass
class Score:
    """What happened over the steps that were watched."""

    steps: int = 0
    steps_reached: int = 0
    miss: Verdict | None = None  # the most telling failure
    cut_at_step: Verdict | None = None  # in the last pass before a step
    suspect: Verdict | None = None
    first_step: int | None = None
    arrived: bool = False
    had_grad: bool = False
    had_values: bool = False
    others_had_values: bool = False  # some tensor of the same optimizer had
    awaits_factor: bool = False  # its zeros may be due to a weight that starts at zero
    # The steps without a gradient since it last had one, and the most such steps there were before.
    gap: int = 0
    longest_gap: int = 0
    cut_in_gap: Verdict | None = None
    cleared_steps: int = 0  # the latest in a row by which its .grad had been filled, and was None


@dataclasses.dataclass(eq=False)
class ParameterHistory:
    """It holds no tensor."""

    identity: Identity
    model: KnownModel | None  # None for a stray
    is_from_start: bool
    # As of the last pass.
    tensor_id: int = 0  # of what an optimizer would hold
    is_whole: bool = True  # not a rank's share of a parameter, which may be empty
    is_trainable: bool = True
    is_held: bool = False
    latest: Verdict | None = None
    left_out: bool = False  # by the `inputs` of some pass
    ever_reached: bool = False
    is_bystander: bool = False  # see bystanders.py

    turn: Turn = dataclasses.field(default_factory=Turn)
    score: Score = dataclasses.field(default_factory=Score)
    watched_steps: int = 0  # in all phases
    earlier_failure: Verdict | None = None  # in an earlier phase of training
    optimizer: KnownOptimizer | None = None  # the last to step it
    stepped_id: int = 0  # the tensor that it stepped
    stepped_after: int = 0  # the pass
    next_step: int = 1  # the number of the step after its last watched one
    unapplied_passes: int = 0  # reached it after another optimizer had taken over from its own

    @property
    def was_frozen(self) -> bool:
        """At all its steps so far."""
        miss = self.score.miss
        return miss is not None and miss.cause is Cause.FROZEN and not self.score.steps_reached

    @property
    def miss(self) -> Verdict | None:
        """Once it has been stepped, the passes after its last step may be another model's."""
        return self.score.miss or self.turn.miss

    def add_pass(self, verdict: Verdict) -> None:
        self.latest = verdict
        if verdict.is_sound:
            self.turn.reached = self.ever_reached = True
            self.unapplied_passes += bool(self.optimizer and self.optimizer.successor)
        # On a tie, the pass just before its own step is the one that was meant to train it.
        elif _vagueness(verdict) <= _vagueness(self.turn.miss):
            self.turn.miss = verdict

    def add_step(self, step: int, others_fill_grad: bool) -> None:
        """`others_fill_grad`: other ranks may have filled .grad, which excuses no cut here."""
        if self.is_trainable and self.was_frozen:  # its training begins only now
            self.score = Score()
        turn, score, self.turn, self.next_step = self.turn, self.score, Turn(), step + 1
        is_set_by_hand = turn.has_values and self.is_whole and not self.ever_reached
        reached = turn.reached or (is_set_by_hand and not (others_fill_grad and is_cut(turn.miss)))
        self.watched_steps += 1
        score.steps += 1
        score.steps_reached += reached
        score.first_step = score.first_step or step
        score.arrived |= turn.arrived
        score.had_grad |= turn.has_grad
        score.had_values |= turn.has_values or (turn.is_unread and turn.reached)
        if turn.miss and _vagueness(turn.miss) < _vagueness(score.miss):
            score.miss = dataclasses.replace(turn.miss, step=step)
        score.suspect = score.suspect or turn.suspect
        score.awaits_factor = turn.was_zero_factor and turn.has_opaque_zeros
        is_cleared = reached and turn.was_filled and not (turn.has_grad or turn.is_unread)
        score.cleared_steps = score.cleared_steps + 1 if is_cleared else 0

        latest = self.latest
        cut = dataclasses.replace(latest, step=step) if latest and is_cut(latest) else None
        score.cut_at_step = score.cut_at_step or cut
        if reached:
            score.longest_gap = max(score.longest_gap, score.gap)
            score.gap, score.cut_in_gap = 0, None
        else:
            score.gap += 1
            score.cut_in_gap = (score.cut_in_gap or cut) if self.is_trainable else None
        self.unapplied_passes = 0


def _vagueness(verdict: Verdict | None) -> int:
    return 9 if verdict is None else _VAGUENESS.get(verdict.cause, 0)
