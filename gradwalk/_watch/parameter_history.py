"""What happened to one parameter over several backward passes and optimizer steps."""

from __future__ import annotations

import dataclasses

from gradwalk._diagnosis.causes import zeros
from gradwalk._diagnosis.verdict import Verdict
from gradwalk._evidence.subjects import Identity
from gradwalk._report.finding import Cause
from gradwalk._watch.program import KnownModel, KnownOptimizer

#: How little each cause tells. A cut, which tells most, counts as 0.
_VAGUENESS: dict[Cause | None, int] = {Cause.DEAD_END: 1, Cause.UNUSED: 2, Cause.UNDETERMINED: 3}


def is_cut(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.cause not in (None, Cause.FROZEN, *_VAGUENESS)


@dataclasses.dataclass
class Turn:
    """What happened since its optimizer's last step."""

    reached: bool = False
    miss: Verdict | None = None  # the most telling failure
    arrived: bool = False  # .grad had values after some pass
    has_grad: bool = False  # .grad was not None at the step
    has_values: bool = False  # ... nor all zeros
    is_unread: bool = False  # .grad could not be read, and gets the benefit of the doubt
    was_zero_factor: bool = False  # some weight that learns was all zeros at the step


@dataclasses.dataclass
class Score:
    """What happened over the steps that were watched."""

    steps: int = 0
    steps_reached: int = 0
    miss: Verdict | None = None  # the most telling failure
    cut_at_step: Verdict | None = None  # in the last pass before a step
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

    turn: Turn = dataclasses.field(default_factory=Turn)
    score: Score = dataclasses.field(default_factory=Score)
    watched_steps: int = 0  # in all phases
    earlier_failure: Verdict | None = None  # in an earlier phase of training
    optimizer: KnownOptimizer | None = None  # the last to step it
    stepped_id: int = 0  # the tensor that it stepped
    stepped_after: int = 0  # the pass
    unapplied_passes: int = 0  # reached it after another optimizer had taken over from its own

    @property
    def next_step(self) -> int:
        return 1 + (self.optimizer.earlier_steps + self.optimizer.steps if self.optimizer else 0)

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
        turn, score, self.turn = self.turn, self.score, Turn()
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
        score.awaits_factor = turn.was_zero_factor and has_opaque_zeros(turn.miss)

        cut = (
            dataclasses.replace(self.latest, step=step)
            if self.latest and is_cut(self.latest)
            else None
        )
        score.cut_at_step = score.cut_at_step or cut
        if reached:
            score.longest_gap, score.gap, score.cut_in_gap = (
                max(score.longest_gap, score.gap),
                0,
                None,
            )
        else:
            score.gap += 1
            score.cut_in_gap = (score.cut_in_gap or cut) if self.is_trainable else None
        self.unapplied_passes = 0


def has_opaque_zeros(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.variant == zeros.FROM_OPAQUE_NODE


def _vagueness(verdict: Verdict | None) -> int:
    return 9 if verdict is None else _VAGUENESS.get(verdict.cause, 0)
