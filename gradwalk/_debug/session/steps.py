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
    """Why recent passes missed a weight. It is worked out only for a weight that all of them did.

    That takes a search of the trace, so for a weight that is missed at step after step it is done
    at the 1st, 2nd, 4th, 8th and so on.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.passes = collections.deque[PastPass](maxlen=_PASSES_KEPT)
        self._known: dict[Weight, tuple[Verdict, int]] = {}  # with the steps in a row

    def at_step(
        self, missed: Bound, round_began: int, reached: Sequence[Weight]
    ) -> dict[Weight, Verdict]:
        """`round_began` is the pass that the last step of any optimizer followed."""
        for weight in reached if self._known else ():
            self._known.pop(weight, None)
        if not self.passes:
            return {weight: self._untraced(weight, subject) for weight, subject in missed.items()}
        logs, found, asked = self._loop.log.weights, {}, {}
        counts = {weight: self._known.get(weight, (None, 0))[1] + 1 for weight in missed}
        for weight, count in counts.items():
            is_known = count > DEFAULT_STEPS and count & (count - 1)
            if is_known and weight not in self._loop.frozen:
                found[weight] = self._known[weight][0]
            else:
                asked[weight] = missed[weight]
        # Before its first step, the passes up to another optimizer's step were meant for that one.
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
        if requires_grad(subject.value):
            return unknown.untraced_step()
        return with_line_of_freezing(frozen.as_given(False, True), weight, self._loop)


class StepObserver:
    """Make it before the step. Call `finish` afterwards, once the passes before it are logged."""

    def __init__(
        self, loop: Loop, step: OptimizerStep, has_closure: bool, last: PastPass | None
    ) -> None:
        self._loop, self.step, self.has_closure = loop, step, has_closure
        self._is_read_by_step = optimizers.is_torchs(step.optimizer)
        # A closure fills .grad after this look, and so may another thread's pass.
        may_read = not has_closure and not C.is_another_pass_running()
        self._grads = {w: grad_of(t) is not None for w, t in step.tensors.items() if may_read}
        self._asked = [w for w, has in self._grads.items() if has]
        self._checks = loop.batch.check(grad_of(step.tensors[w]) for w in self._asked)
        # Zeros behind a custom Function may be due to a weight that starts at zero, as in LoRA.
        verdicts = [last.verdicts.get(weight) for weight in self._asked] if last else []
        arrivals = (loop.log.weights[weight.number].since_step for weight in self._asked)
        verdicts += (arrival.suspect for arrival in arrivals if arrival)
        self._factors = list(self._grads) if any(map(_is_opaque, verdicts)) else []
        self._of_factors = loop.batch.check(step.tensors[w] for w in self._factors)

    def finish(self, misses: Misses, round_began: int) -> dict[int, Outcome]:
        loop, logs = self._loop, self._loop.log.weights
        if self._asked:
            loop.read(self.step.number)
        due = {
            w: s
            for w, s in self.step.bound.items()
            if logs[w.number].stepped_after != loop.log.passes
        }
        grads = self._grad_states(due)
        arrivals = {w: a for w in due if (a := logs[w.number].since_step) and a.verdict.is_sound}
        missed = {weight: subject for weight, subject in due.items() if weight not in arrivals}
        verdicts = misses.at_step(missed, round_began, list(arrivals))
        # What another optimizer's pass had left there may have been cleared with good reason.
        emptied = {w: due[w] for w in arrivals if grads[w] < Grad.UNREAD}
        if emptied and misses.passes:
            verdicts |= {
                w: v for w, v in misses.passes[-1].judge(emptied, loop).items() if v.is_cut
            }
        arrivals |= {weight: Received(verdict.stripped()) for weight, verdict in verdicts.items()}
        has_zero_factor = any(
            self._of_factors.is_nonzero(index) is False and grads.get(weight) is Grad.VALUES
            for index, weight in enumerate(self._factors)
        )
        tensors = self.step.tensors
        users = collections.Counter(map(id, tensors.values()))
        return {
            weight.number: Outcome(
                arrival,
                grads[weight],
                self._is_read_by_step and weight.holding is Holding.ITSELF,
                has_zero_factor and (_is_opaque(arrival.verdict) or _is_opaque(arrival.suspect)),
                self._cleared_at(weight) if arrival.grad > grads[weight] < Grad.UNREAD else Site(),
                weight in tensors and users[id(tensors[weight])] > 1,
            )
            for weight, arrival in arrivals.items()
        }

    def _grad_states(self, due: Bound) -> dict[Weight, Grad]:
        states = dict.fromkeys(due, Grad.UNREAD)
        states |= {w: Grad.NONE for w, has in self._grads.items() if w in due and not has}
        for index, weight in enumerate(self._asked):
            if weight in due:
                states[weight] = grad_state(True, self._checks.is_nonzero(index))
        for weight, subject in due.items():
            # One rank's share may be empty, or rightly get zeros.
            is_empty = weight in self.step.tensors and self.step.tensors[weight].numel() == 0
            is_shared = subject.value is not subject.held and states[weight] is not Grad.NONE
            if is_empty or is_shared:
                states[weight] = Grad.UNREAD
        return states

    def _cleared_at(self, weight: Weight) -> Site:
        if not (recorders := self._loop.recorders()):
            return Site()
        recording = Recording(recorders[0])
        site = recording.query.site_of_grad_change(self.step.tensors[weight])
        return recording.site(site).stripped()


def _is_opaque(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.variant is Rule.OPAQUE_NODE
