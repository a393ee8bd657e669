"""Observe one step of an optimizer: what .grad holds, and why a weight has no gradient."""

import collections
from collections.abc import Sequence

from gradwalk._debug.causes.rules import frozen, unknown
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import Loop, OptimizerStep
from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.log.log import Grad, Holding, Outcome, Received
from gradwalk._debug.log.weight import Bound, Weight, grad_of
from gradwalk._debug.report.finding import Rule
from gradwalk._debug.session.passes import PastPass, grad_state, with_line_of_freezing
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

_PASSES_KEPT = 8


class Misses:
    """Works out why the recent passes missed a weight, but only for one that all of them missed.

    That takes a search of the trace. So for a weight that is missed at step after step, it is done
    at the first few steps, and then only at the 4th, 8th, 16th and so on.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.passes = collections.deque[PastPass](maxlen=_PASSES_KEPT)
        # For each weight: its last verdict, and for how many steps in a row it has been missed.
        self._known: dict[Weight, tuple[Verdict, int]] = {}

    def at_step(
        self, missed: Bound, round_began: int, reached: Sequence[Weight]
    ) -> dict[Weight, Verdict]:
        """Return the most telling verdict on each missed weight, from the passes since its step.

        `round_began` is the pass that the last step of any optimizer followed.
        """
        if self._known:
            for weight in reached:
                self._known.pop(weight, None)
        if not self.passes:
            return {weight: self._untraced(weight, subject) for weight, subject in missed.items()}
        logs, found, asked = self._loop.log.weights, {}, {}
        counts = {weight: self._known.get(weight, (None, 0))[1] + 1 for weight in missed}
        for weight, count in counts.items():
            is_known = count > DEFAULT_STEPS and count & (count - 1)  # not a power of two
            if is_known and weight not in self._loop.frozen:
                found[weight] = self._known[weight][0]
            else:
                asked[weight] = missed[weight]
        # For a weight that has not been stepped yet, the passes before another optimizer's step do
        # not count, since they were meant for that optimizer.
        since = {weight: logs[weight.number].stepped_after or round_began for weight in asked}
        for past in reversed(self.passes):
            is_latest = past is self.passes[-1]
            asked = {w: s for w, s in asked.items() if is_latest or past.number > since[w]}
            for weight, verdict in past.judge(asked, self._loop).items():
                # On a tie, the pass just before its own step is the one that was meant to train it.
                if weight not in found or verdict.vagueness < found[weight].vagueness:
                    found[weight] = verdict
                if verdict.is_cut:
                    del asked[weight]
        self._known |= {weight: (verdict, counts[weight]) for weight, verdict in found.items()}
        return found

    def _untraced(self, weight: Weight, subject: Subject) -> Verdict:
        """Return the verdict on a missed weight when there is no traced pass to search."""
        if requires_grad(subject.value):
            return unknown.untraced_step()
        return with_line_of_freezing(frozen.as_given(False, True), weight, self._loop)


class StepObserver:
    """Observes one step of an optimizer that is judged in full.

    Make it before the step. Call `finish` afterwards, once the passes before the step are logged.
    """

    def __init__(
        self, loop: Loop, step: OptimizerStep, has_closure: bool, last: PastPass | None
    ) -> None:
        self._loop, self.step, self.has_closure = loop, step, has_closure
        self._is_read_by_step = optimizers.is_torchs(step.optimizer)
        # A closure fills .grad only after this point, and so may another thread's pass.
        may_read = not has_closure and not C.is_another_pass_running()
        self._has_grad = {w: grad_of(t) is not None for w, t in step.tensors.items() if may_read}
        self._with_grad = [weight for weight, has_grad in self._has_grad.items() if has_grad]
        self._grad_checks = loop.batch.check(grad_of(step.tensors[w]) for w in self._with_grad)
        # Zeros behind a custom Function may be due to a weight that starts at zero, as in LoRA.
        verdicts = [last.verdicts.get(weight) for weight in self._with_grad] if last else []
        arrivals = (loop.log.weights[weight.number].since_step for weight in self._with_grad)
        verdicts += (arrival.suspect for arrival in arrivals if arrival)
        self._factors = list(self._has_grad) if any(map(_is_opaque, verdicts)) else []
        self._factor_checks = loop.batch.check(step.tensors[w] for w in self._factors)

    def finish(self, misses: Misses, round_began: int) -> dict[int, Outcome]:
        """Return what the step found of each weight, by the weight's number."""
        loop, logs = self._loop, self._loop.log.weights
        if self._with_grad:
            loop.read(self.step.number)
        due = {
            weight: subject
            for weight, subject in self.step.bound.items()
            if logs[weight.number].stepped_after != loop.log.passes
        }
        grads = self._grad_states(due)
        arrivals: dict[Weight, Received] = {}
        for weight in due:
            received = logs[weight.number].since_step
            if received and received.verdict.is_sound:
                arrivals[weight] = received
        missed = {weight: subject for weight, subject in due.items() if weight not in arrivals}
        verdicts = misses.at_step(missed, round_began, list(arrivals))
        # What another optimizer's pass had left in .grad may have been cleared with good reason.
        emptied = {w: due[w] for w in arrivals if grads[w] < Grad.UNREAD}
        if emptied and misses.passes:
            latest = misses.passes[-1].judge(emptied, loop)
            verdicts |= {weight: verdict for weight, verdict in latest.items() if verdict.is_cut}
        arrivals |= {weight: Received(verdict.stripped()) for weight, verdict in verdicts.items()}
        has_zero_factor = any(
            self._factor_checks.is_nonzero(index) is False and grads.get(weight) is Grad.VALUES
            for index, weight in enumerate(self._factors)
        )
        tensors = self.step.tensors
        weights_per_tensor = collections.Counter(map(id, tensors.values()))
        outcomes = {}
        for weight, arrival in arrivals.items():
            grad = grads[weight]
            is_read_by_step = self._is_read_by_step and weight.holding is Holding.ITSELF
            awaits_factor = has_zero_factor and (
                _is_opaque(arrival.verdict) or _is_opaque(arrival.suspect)
            )
            was_cleared = grad < arrival.grad and grad < Grad.UNREAD
            cleared_at = self._cleared_at(weight) if was_cleared else Site()
            is_shared = weight in tensors and weights_per_tensor[id(tensors[weight])] > 1
            outcomes[weight.number] = Outcome(
                arrival, grad, is_read_by_step, awaits_factor, cleared_at, is_shared
            )
        return outcomes

    def _grad_states(self, due: Bound) -> dict[Weight, Grad]:
        """Return what the .grad of each weight held when the step began."""
        states = dict.fromkeys(due, Grad.UNREAD)
        states |= {w: Grad.NONE for w, has in self._has_grad.items() if w in due and not has}
        for index, weight in enumerate(self._with_grad):
            if weight in due:
                states[weight] = grad_state(True, self._grad_checks.is_nonzero(index))
        for weight, subject in due.items():
            # One rank's share may be empty, or rightly get zeros.
            is_empty = weight in self.step.tensors and self.step.tensors[weight].numel() == 0
            is_shared = subject.value is not subject.held and states[weight] is not Grad.NONE
            if is_empty or is_shared:
                states[weight] = Grad.UNREAD
        return states

    def _cleared_at(self, weight: Weight) -> Site:
        """Return where .grad was last zeroed or assigned, or an empty Site without a trace."""
        if not (recorders := self._loop.recorders()):
            return Site()
        recording = Recording(recorders[0])
        site = recording.query.site_of_grad_change(self.step.tensors[weight])
        return recording.site(site).stripped()


def _is_opaque(verdict: Verdict | None) -> bool:
    """Return whether the verdict rests on a custom Function or a compiled region."""
    return verdict is not None and verdict.variant is Rule.OPAQUE_NODE
