"""Observe one backward pass: which weights it reaches, and what it delivers to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from gradwalk._causes.decide import Diagnosis
from gradwalk._causes.rules import unapplied, zeros
from gradwalk._causes.verdict import REACHED, Verdict
from gradwalk._checks.check import Loop, Pass
from gradwalk._core.compiler import compiles_autograd
from gradwalk._evidence import observed
from gradwalk._evidence.case import Case, Evidence
from gradwalk._evidence.finite import FiniteCheck
from gradwalk._evidence.trace import Recording
from gradwalk._extension.load import C
from gradwalk._log.records import Arrival, Grad, Holding
from gradwalk._weights.weight import Bound, Weight, grad_of


@dataclasses.dataclass
class PastPass:
    """What is needed to tell later why a pass missed a weight. It keeps no graph."""

    number: int
    recording: Recording  # the trace as it was when the pass began
    is_whole: bool  # that holds the entire forward pass
    size: tuple[int, int, int]  # of the graph
    #: At first, only on the weights for which it took the graph to tell.
    verdicts: dict[Weight, Verdict]

    def judge(self, bound: Bound, loop: Loop) -> dict[Weight, Verdict]:
        absent = [weight for weight in bound if weight not in self.verdicts]
        if absent:
            subjects, recorder = [bound[weight] for weight in absent], self.recording.recorder
            recording = self.recording.about([subject.value for subject in subjects])
            evidence = Evidence(
                [], subjects, recorder, self.is_whole, loop.models_of(absent), recording=recording
            )
            # They are kept, since the trace forgets a weight at its step.
            self.verdicts |= zip(absent, Diagnosis(evidence).verdicts(), strict=True)
        return {weight: self.verdicts[weight] for weight in bound}


class PassObserver:
    """Make it before the engine runs, and call `finish` afterwards.

    `chosen` has the ids of the `inputs` that the pass was given, if it was given any.
    """

    def __init__(self, loop: Loop, running: Pass, chosen: Collection[int]) -> None:
        self._loop, self.running = loop, running
        evidence = running.evidence
        assert running.recording is not None
        self._weights, self._is_alone = list(running.bound), not C.is_another_pass_running()
        self._chosen = [not chosen or id(x) in chosen for x in evidence.inputs]
        self.past = PastPass(
            loop.log.passes + 1, running.recording, evidence.whole, evidence.graph.size(), {}
        )
        # Compiled autograd cannot trace a hook of ours.
        running.probe = None if compiles_autograd() else C.EdgeProbe(evidence.graph)

    def cancel(self) -> None:
        if self.running.probe:
            self.running.probe.finish()

    def finish(self, known: PastPass | None, fills_grad: bool) -> dict[Weight, Arrival]:
        """`known` is an earlier pass whose verdicts may be used again, if its graph is alike."""
        loop, running = self._loop, self.running
        evidence, probe = running.evidence, running.probe
        self.cancel()
        if probe:
            loop.batch.add(probe.checks())
        running.finite = FiniteCheck(
            evidence.graph, evidence.outputs, evidence.recorder, True, loop.batch
        )
        # Another thread's pass may be writing .grad.
        running.may_read_grads = fills_grad and not C.is_another_pass_running()
        grads = [grad_of(s.held) if running.may_read_grads else None for s in evidence.subjects]
        sees_all = probe and probe.has_seen_pass() and not evidence.graph.has_checkpoint()
        running.grads = loop.batch.check(
            grad if not sees_all or weight not in loop.with_values else None
            for weight, grad in zip(self._weights, grads, strict=True)
        )
        loop.read(running.step)

        delivered = evidence.facts
        has_doubts = not loop.with_values.issuperset(self._weights)
        if probe and (has_doubts or any(facts.opaque for facts in evidence.facts)):
            probe.correct(evidence.graph)
            delivered = evidence.graph.facts(evidence.inputs, None)
        earlier = known.verdicts if known and known.size == self.past.size else {}
        self.past.verdicts = dict(self._verdicts(delivered, earlier))
        arrivals = {}
        for index, weight in enumerate(self._weights):
            if (verdict := self.past.verdicts.get(weight)) and verdict.is_sound:
                grad = grad_state(grads[index], running.grads.is_nonzero(index))
                if fills_grad and (not running.may_read_grads or weight.holding is Holding.SHARE):
                    grad = Grad.UNREAD
                is_suspect = grad < Grad.UNREAD and weight not in loop.with_values and not earlier
                case = Case(evidence, index, facts=delivered[index]) if is_suspect else None
                suspect = zeros.suspect(case) if case else None
                arrivals[weight] = Arrival(REACHED, grad, suspect and suspect.stripped())
        if probe and self._was_read() and {a.grad for a in arrivals.values()} == {Grad.ZEROS}:
            return self._with_endings(arrivals, probe) if not earlier else arrivals
        return arrivals

    def _with_endings(
        self, arrivals: dict[Weight, Arrival], probe: C.EdgeProbe
    ) -> dict[Weight, Arrival]:
        """Nothing but zeros has arrived anywhere, as behind a softmax that is saturated."""
        evidence = self.running.evidence
        for index, ending in enumerate(probe.endings(evidence.graph, evidence.inputs)):
            arrival = arrivals.get(weight := self._weights[index])
            if arrival and ending.node and not arrival.suspect:
                suspect = zeros.ended_at(ending.node, Case(evidence, index).op_of(ending.node))
                arrivals[weight] = arrival._replace(suspect=suspect.stripped())
        return arrivals

    def _verdicts(
        self, delivered: list[C.GraphFacts], earlier: dict[Weight, Verdict]
    ) -> Iterator[tuple[Weight, Verdict]]:
        """A weight that is simply not in the graph is left for later, as it may not matter."""
        evidence, frozen = self.running.evidence, self._loop.frozen
        diagnosis, has_checkpoint = Diagnosis(evidence), evidence.graph.has_checkpoint()
        for index, weight in enumerate(self._weights):
            facts, now = evidence.facts[index], delivered[index]
            if not facts.wants_gradient:
                if weight not in frozen:
                    frozen[weight] = diagnosis.decide(Case(evidence, index))
                yield weight, frozen[weight]
            elif not self._chosen[index] and (facts.fed or has_checkpoint):
                yield weight, unapplied.left_out()
            elif self._is_plain(facts, now, index):
                yield weight, REACHED
            elif facts.fed or facts.dropper or facts.maker or has_checkpoint:
                seen = observed.delivered(now) if facts.opaque and facts.fed else None
                if seen and seen.gradient == "values" and not self._was_read():
                    seen = None  # a tensor arrived, but it may be all zeros
                yield weight, earlier.get(weight) or diagnosis.decide(Case(evidence, index, seen))

    def _is_plain(self, facts: C.GraphFacts, now: C.GraphFacts, index: int) -> bool:
        subject = self.running.evidence.subjects[index]
        if not (now.fed and now.live and now.open) or (
            facts.maker and subject.value is subject.held
        ):
            return False
        return not facts.opaque or self._was_read()

    def _was_read(self) -> bool:
        probe = self.running.probe
        return probe is not None and probe.has_seen_pass() and self._loop.batch.has_read


def grad_state(grad: object, is_nonzero: bool | None) -> Grad:
    if grad is None:
        return Grad.NONE
    return Grad.UNREAD if is_nonzero is None else Grad.VALUES if is_nonzero else Grad.ZEROS
