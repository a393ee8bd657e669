"""The score of a training loop: its passes and steps, and a history for each parameter."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import optimizers
from gradwalk._evidence.arguments import requires_grad
from gradwalk._evidence.subjects import Identity, Subject
from gradwalk._torch import distributed, flags
from gradwalk._torch.modules import lacks_values
from gradwalk._watch import judgement
from gradwalk._watch.parameter_history import ParameterHistory, Score, Turn
from gradwalk._watch.program import KnownOptimizer, Member


class LoopHistory:
    """`steps` is how many steps each parameter is judged by, or None for all."""

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self.parameters: dict[Hashable, ParameterHistory] = {}
        self.current: list[ParameterHistory] = []  # those of the last pass
        self._by_tensor: dict[int, list[ParameterHistory]] = {}
        self.unregistered: list[tuple[Identity, Verdict]] = []
        self.frozen_groups: dict[ParameterHistory, list[ParameterHistory]] = {}
        self.passes = 0
        self.most_steps = 0  # that were watched of any one optimizer or parameter
        self.idle_steps = 0  # before the first pass
        self.steps_in_backward = False
        self.outside_models: list[str] = []  # the loss reaches them, and no optimizer holds them
        self.notes: list[str] = []
        self.fault = ""
        self._watched_steps = collections.Counter[KnownOptimizer]()  # since the watch last woke
        self._stepped_since_pass = False

    def enrol(
        self, members: Sequence[Member], held: set[int]
    ) -> list[tuple[ParameterHistory, Subject]]:
        """Call before each pass. `held` has the ids of the tensors that some optimizer holds."""
        self.current, self._by_tensor = [], {}
        for key, subject, model in members:
            if key not in self.parameters:
                self.parameters[key] = ParameterHistory(subject.identity, model, not self.passes)
            history = self.parameters[key]
            history.identity.values = subject.values  # a lazy parameter has none at first
            history.tensor_id, history.is_whole = id(subject.held), subject.held is subject.value
            history.is_trainable = requires_grad(subject.value)
            history.is_held = history.tensor_id in held or history.tensor_id == history.stepped_id
            # Another optimizer has stepped since, so the passes before that were meant for it.
            if self._stepped_since_pass and history.is_held and self._is_waiting(history):
                history.turn.miss = None
            if self._stepped_since_pass:  # what those left in .grad may be cleared with good reason
                history.turn.arrived = False
            self.current.append(history)
            self._by_tensor.setdefault(history.tensor_id, []).append(history)
        self._stepped_since_pass = False
        return list(zip(self.current, (member.subject for member in members), strict=True))

    def _is_waiting(self, history: ParameterHistory) -> bool:
        return not self.steps_in_backward and not history.score.steps

    def _due(self, optimizer: Optimizer) -> list[tuple[ParameterHistory, Tensor]]:
        """What it holds, less what a wrapper or an inner optimizer has just stepped."""
        return [
            (history, tensor)
            for tensor in optimizers.held_by(optimizer)
            for history in self._by_tensor.get(id(tensor), ())
            if history.stepped_after != self.passes
        ]

    def look_at_grads(self, optimizer: Optimizer, batch: flags.Batch) -> None:
        """Call before a step, and read the batch before `add_step`."""
        due = self._due(optimizer)
        # Only torch's own optimizers are known to take their gradients from .grad.
        is_torchs = optimizers.is_torchs(optimizer)
        for history, tensor in due:
            turn, score = history.turn, history.score
            turn.is_unread = not (is_torchs and history.is_whole) or lacks_values(tensor)
            if tensor.grad is not None and history.is_whole:
                turn.has_grad = True
                if score.had_values and score.steps_reached:
                    turn.has_values = True
                else:
                    batch.ask(tensor.grad, functools.partial(_note_values, turn))

        behind_zeros = [h.turn for h, _ in due if h.turn.has_opaque_zeros]
        for history, tensor in due if behind_zeros else ():
            # A bias of zeros is added, and so stands in no gradient's way.
            if history.turn.reached and not history.identity.name.endswith("bias"):
                batch.ask(tensor, functools.partial(_note_factor, behind_zeros))

    def add_step(
        self, optimizer: Optimizer, known: KnownOptimizer, ran_closure: bool
    ) -> list[ParameterHistory]:
        """Returns the histories that it has stepped."""
        due = [history for history, _ in self._due(optimizer)]
        begins_phase = known.has_new_group and any(not h.score.steps for h in due)
        known.has_new_group, known.successor = False, None
        for before in {h.optimizer for h in due if h.optimizer} - {known}:
            before.successor = known
            if known.steps == 1:
                known.earlier_steps = max(known.earlier_steps, before.earlier_steps + before.steps)
        others_fill_grad = distributed.world() is not None
        for history in due:
            if begins_phase and history.score.steps >= (self.steps or 1):
                # What it learnt in the last phase says nothing of the loss that begins now.
                history.earlier_failure = judgement.failure_in_phase(history, self.steps)
                history.score = Score()
            history.turn.is_unread |= ran_closure  # which filled .grad after it was looked at
            history.add_step(known.earlier_steps + known.steps, others_fill_grad)
            history.optimizer, history.is_held = known, True
            history.stepped_id, history.stepped_after = history.tensor_id, self.passes
        any_values = any(history.score.had_values for history in due)
        for history in due:
            history.score.others_had_values |= any_values
        for group in optimizers.frozen_groups(optimizer):
            if own := [h for tensor in group for h in self._by_tensor.get(id(tensor), ())]:
                self.frozen_groups[own[0]] = own
        self._watched_steps[known] += 1
        self._stepped_since_pass = True
        self.most_steps = max(
            self.most_steps, self._watched_steps[known], *(h.watched_steps for h in due)
        )
        return due

    def add_missed_steps(self) -> None:
        """After a pass with steps inside it. Those are taken only where a gradient arrives."""
        for history in self.current:
            is_missed = history.optimizer and history.optimizer.steps_in_backward
            if is_missed and history.stepped_after != self.passes and not history.turn.reached:
                history.add_step(history.next_step, others_fill_grad=False)

    def wake(self) -> None:
        """What happened before the watch rested says nothing of the step that comes next."""
        self._watched_steps.clear()
        self._by_tensor = {}
        for history in self.parameters.values():
            if history.is_held:
                history.turn = Turn()

    def forget_optimizers_that_are_gone(self) -> None:
        for known in [known for known in self._watched_steps if known.get() is None]:
            del self._watched_steps[known]

    def has_seen_enough(self, steps: int, patience: int | None) -> bool:
        """Whether each parameter has had its steps, or others have had `patience` meanwhile."""
        most = max(self._watched_steps.values(), default=0)
        if not most:
            return False
        if patience is not None and most >= patience:
            return True
        held = [history for history in self.current if history.is_held and not history.is_bystander]
        if not held:
            return most >= steps
        return not any(self._needs_more(history, steps, most) for history in held)

    def _needs_more(self, history: ParameterHistory, steps: int, most: int) -> bool:
        score = history.score
        if self.steps_in_backward and not history.ever_reached:
            return most < steps  # its optimizer steps only when a gradient arrives
        return score.steps < steps or (score.awaits_factor and not score.had_values)


def _note_values(turn: Turn, has_values: bool | None) -> None:
    turn.has_values = bool(has_values)
    turn.is_unread |= has_values is None


def _note_factor(turns: list[Turn], has_values: bool | None) -> None:
    if has_values is False and not turns[0].was_zero_factor:
        for turn in turns:
            turn.was_zero_factor = True
