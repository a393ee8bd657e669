"""Observe one backward pass: which weights it reaches, and what it delivers to them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.rules import frozen as frozen_rules
from gradwalk._debug.causes.rules import updates, zeros
from gradwalk._debug.causes.verdict import REACHED, Verdict
from gradwalk._debug.checks.check import BackwardPass, Loop
from gradwalk._debug.evidence import finite, observed
from gradwalk._debug.evidence.case import Case, Evidence
from gradwalk._debug.evidence.finite import FiniteCheck
from gradwalk._debug.evidence.placement import accumulated_gradient
from gradwalk._debug.evidence.trace import Recording, Site, place_of
from gradwalk._debug.log.log import Condition, Grad, Holding, Received, Streak
from gradwalk._debug.log.weight import Bound, Weight, grad_of
from gradwalk._debug.report.finding import Cause
from gradwalk._debug.torch_.batch import Batch
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import Endpoint, find_endpoints, leaf_behind
from gradwalk._walk.compiler import compiles_autograd
from gradwalk._walk.load import C


@dataclasses.dataclass
class PastPass:
    """What is needed to tell later why a pass missed a weight. It keeps no graph."""

    number: int
    recording: Recording  # the trace as it was when the pass began
    is_whole: bool  # the recording holds the entire forward pass
    size: tuple[int, int, int] | None  # of the graph, if the pass was judged in full
    #: At first this has only the verdicts that needed the graph. `judge` adds the others.
    verdicts: dict[Weight, Verdict]

    def judge(self, bound: Bound, loop: Loop) -> dict[Weight, Verdict]:
        """Return this pass's verdict on each weight, searching the trace for any not known."""
        absent = [weight for weight in bound if weight not in self.verdicts]
        if absent:
            subjects, recorder = [bound[weight] for weight in absent], self.recording.recorder
            recording = self.recording.about([subject.value for subject in subjects])
            evidence = Evidence(
                [], subjects, recorder, self.is_whole, loop.models_of(absent), recording=recording
            )
            # The verdicts are kept, since the trace forgets a weight at its step.
            for weight, verdict in zip(absent, Diagnosis(evidence).verdicts(), strict=True):
                self.verdicts[weight] = with_line_of_freezing(verdict, weight, loop)
        return {weight: self.verdicts[weight] for weight in bound}


class Probed:
    """The part of watching a traced pass that takes no Python for each weight.

    Make it before the pass, so that it can put its hooks on the graph.
    """

    def __init__(
        self,
        call: BackwardCall,
        outputs: list[Endpoint],
        graph: C.GraphQuery,
        recorder: C.Recorder,
        is_whole: bool,
        may_spare: bool,
    ) -> None:
        self.call, self.graph, self.is_whole = call, graph, is_whole
        self.outputs = outputs
        self.recording = Recording(recorder, self.outputs)
        self.fills_all = call.fills_grad and not call.inputs
        recorder.check_spared()
        # Compiled autograd cannot trace a hook of ours.
        self.probe: C.EdgeProbe | None = None
        if not compiles_autograd():
            self.probe = C.EdgeProbe(graph, may_spare and self.fills_all)

    def cancel(self) -> None:
        """Take the hooks off the graph, after a pass that raised."""
        if self.probe:
            self.probe.finish()

    def finish(self, batch: Batch) -> None:
        """Take the hooks off the graph, and add the checks of the pass's values to `batch`.

        Read the batch before using `is_finite_and_moderate` or `is_harmless`.
        """
        # Another thread's pass may be writing .grad.
        self.may_read_grads = self.call.fills_grad and not C.is_another_pass_running()
        if self.probe:
            self.probe.finish(self.may_read_grads)
            batch.add(self.probe.checks())
        self.finite = FiniteCheck(self.graph, self.outputs, self.recording.recorder, True, batch)

    @property
    def is_finite_and_moderate(self) -> bool:
        """Whether the pass was seen to have no NaN, no Inf and no gradient close to overflow."""
        if self.probe is None or not self.may_read_grads:
            return False
        checks = self.probe.checks()
        return not (checks.found() or checks.has_large()) and self.finite.is_finite

    def is_harmless(self) -> bool:
        """Return whether any NaN or Inf in the pass has stayed out of the loss and gradients."""
        if self.is_finite_and_moderate:
            return True
        if self.probe is None or not self.may_read_grads or self.probe.is_sparing():
            return False
        if self.finite.origins(self.probe, [*self.graph.leaves()]):
            return False
        return finite.dropped_loss(self.recording.recorder, has_died=False) is None


class PassObserver:
    """The part of watching a pass that works on each weight, for a pass that is judged in full.

    Make it before the engine runs or, for a pass that is judged only because it met a NaN, after.
    """

    def __init__(self, loop: Loop, running: BackwardPass, probed: Probed) -> None:
        self._loop, self.running, self.probed = loop, running, probed
        chosen = {id(leaf_behind(each)) for each in find_endpoints(probed.call.inputs)}
        self._weights = list(running.bound)
        # A call without `inputs=` asks for the gradient of every weight.
        self._chosen = [not chosen or id(x) in chosen for x in running.evidence.inputs]
        if running.is_tentative:
            running.asked = set(itertools.compress(self._weights, self._chosen))
        size = probed.graph.size()
        self.past = PastPass(loop.log.passes + 1, probed.recording, probed.is_whole, size, {})

    def finish(self, known: PastPass | None) -> dict[Weight, Received]:
        """Work out the pass's verdicts, and return what it brought to each weight it reached.

        `known` is an earlier pass, whose verdicts are used again if its graph has the same size.
        """
        loop, running, probed = self._loop, self.running, self.probed
        evidence, probe, fills_grad = running.evidence, probed.probe, probed.call.fills_grad
        running.probe, running.finite = probe, probed.finite
        running.may_read_grads = probed.may_read_grads
        grads = [
            accumulated_gradient(subject.held) if running.may_read_grads else None
            for subject in evidence.subjects
        ]
        running.grads = loop.batch.check(grads)
        loop.read(running.step)

        delivered = evidence.facts
        if probe:
            probe.correct(evidence.graph)
            delivered = evidence.graph.facts(evidence.inputs, None)
        earlier = known.verdicts if known and known.size == self.past.size else {}
        self.past.verdicts = dict(self._verdicts(delivered, earlier))
        for index, subject in enumerate(evidence.subjects):
            # A fused backward adds to main_grad itself, and hands on only a placeholder.
            has_main_grad = grads[index] is not None and grads[index] is not grad_of(subject.held)
            if has_main_grad and evidence.facts[index].fed and running.grads.is_nonzero(index):
                self.past.verdicts[self._weights[index]] = REACHED
        arrivals = {}
        for index, weight in enumerate(self._weights):
            if (verdict := self.past.verdicts.get(weight)) and verdict.is_sound:
                grad = grad_state(grads[index], running.grads.is_nonzero(index))
                if fills_grad and (not running.may_read_grads or weight.holding is Holding.SHARE):
                    grad = Grad.UNREAD
                is_suspect = grad < Grad.UNREAD and not earlier
                suspect = None
                if is_suspect:
                    suspect = zeros.suspect(Case(evidence, index, facts=delivered[index]))
                arrivals[weight] = Received(REACHED, grad, suspect.stripped() if suspect else None)
        if probe and self._was_read() and not (earlier or probe.is_sparing()):
            self._add_endings(arrivals, probe)
        return arrivals

    def _add_endings(self, arrivals: dict[Weight, Received], probe: C.EdgeProbe) -> None:
        """For each weight that got only zeros, find the op at which its gradient ended."""
        evidence = self.running.evidence
        zeroed = {weight for weight, arrival in arrivals.items() if _has_zeros(weight, arrival)}
        if not zeroed:
            return
        are_all_zeros = {arrival.grad for arrival in arrivals.values()} == {Grad.ZEROS}
        for index, ending in enumerate(probe.endings(evidence.graph, evidence.inputs)):
            weight, node = self._weights[index], ending.node
            if weight not in zeroed or node is None:
                continue
            arrival = arrivals[weight]
            computes = node.role is None and node.rearrangement == C.Rearrangement.NONE
            if ending.is_own and computes:  # values came all the way, past any Function
                arrival = arrival._replace(suspect=None)
            verdict = zeros.ended_at(node, Case(evidence, index).op_of(node)).stripped()
            # Nothing but zeros has arrived anywhere, as behind a softmax that is saturated.
            if are_all_zeros and not arrival.suspect:
                arrival = arrival._replace(suspect=verdict)
            if dead := zeros.for_good(verdict, ending):
                arrival = arrival._replace(zeroed_at=dead)
            arrivals[weight] = arrival

    def _verdicts(
        self, delivered: list[C.GraphFacts], earlier: dict[Weight, Verdict]
    ) -> Iterator[tuple[Weight, Verdict]]:
        """Yield the verdict on each weight that is frozen, or that the graph has evidence on.

        A weight that is simply not in the graph is left for later, since another pass may reach it.
        """
        evidence, frozen = self.running.evidence, self._loop.frozen
        diagnosis, has_checkpoint = Diagnosis(evidence), evidence.graph.has_checkpoint()
        for index, weight in enumerate(self._weights):
            facts, now = evidence.facts[index], delivered[index]
            if not facts.wants_gradient:
                if weight not in frozen:
                    verdict = diagnosis.decide(Case(evidence, index))
                    frozen[weight] = with_line_of_freezing(verdict, weight, self._loop)
                yield weight, frozen[weight]
                continue
            frozen.pop(weight, None)
            if not self._chosen[index] and (facts.fed or has_checkpoint):
                yield weight, updates.left_out()
            elif self._is_plainly_reached(facts, now, index):
                yield weight, REACHED
            elif facts.fed or facts.dropper or facts.maker or has_checkpoint:
                seen = observed.delivered(now) if facts.opaque and facts.fed else None
                if seen and seen.gradient == "values" and not self._was_read():
                    seen = None  # a tensor arrived, but it may be all zeros
                known = earlier.get(weight)
                # The same graph may deliver less than it did.
                if known is None or (known.is_sound and seen and seen.gradient != "values"):
                    known = diagnosis.decide(Case(evidence, index, seen))
                yield weight, known

    def _is_plainly_reached(self, facts: C.GraphFacts, now: C.GraphFacts, index: int) -> bool:
        """Return whether the gradient has arrived beyond doubt, so that no diagnosis is needed."""
        subject = self.running.evidence.subjects[index]
        if not (now.fed and now.live and now.open):
            return False
        if facts.maker and subject.value is subject.held:
            return False
        return not facts.opaque or self._was_read()

    def _was_read(self) -> bool:
        """Return whether the probe has seen this pass, and its values have been read."""
        probe = self.running.probe
        return probe is not None and probe.has_seen_pass() and self._loop.batch.has_read


def grad_state(grad: object, is_nonzero: bool | None) -> Grad:
    """Classify a .grad. `is_nonzero` is None if its values were not read."""
    if grad is None:
        return Grad.NONE
    if is_nonzero is None:
        return Grad.UNREAD
    return Grad.VALUES if is_nonzero else Grad.ZEROS


def _has_zeros(weight: Weight, arrival: Received) -> bool:
    """Return whether the weight's gradient is all zeros.

    The .grad of an FSDP share is not read after a pass, so this goes by what the observer read at
    the last step.
    """
    if weight.holding is Holding.SHARE:
        return weight.streaks().get(Condition.MISSED, Streak()).length > 0
    return arrival.grad is Grad.ZEROS


def with_line_of_freezing(verdict: Verdict, weight: Weight, loop: Loop) -> Verdict:
    """Add the line that froze the weight to a `frozen` verdict that has no line.

    The observer knows that line even if it ran while nothing was traced.
    """
    if verdict.cause is not Cause.FROZEN or verdict.site.place:
        return verdict
    assert loop.observer is not None and weight.timeline is not None
    places = [place_of(frame) for frame in loop.observer.frames_of_freezing(weight.timeline)]
    if not places:
        return verdict
    in_library = places[1] if len(places) > 1 else None
    return frozen_rules.turned_off(Site(places[0], in_library))
