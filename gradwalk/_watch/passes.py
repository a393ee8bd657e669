"""Judge one backward pass of a loop: before it runs by its graph, and then by what it delivered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import Tensor

from gradwalk._causes.decide import Diagnosis
from gradwalk._causes.rules import unknown, zeros
from gradwalk._causes.verdict import REACHED, Verdict
from gradwalk._evidence import observed
from gradwalk._evidence.arguments import find_endpoints
from gradwalk._evidence.case import Case, Evidence
from gradwalk._extension.load import C
from gradwalk._torch import flags
from gradwalk._torch.compiler import compiles_autograd
from gradwalk._torch.modules import is_batched
from gradwalk._torch.patches import BackwardCall
from gradwalk._watch.finiteness import PassCheck
from gradwalk._watch.parameter_history import ParameterHistory


@dataclasses.dataclass
class CallSite:
    """The verdicts of the passes that one stack of calls has started since the last step."""

    passes: int = 0
    verdicts: dict[ParameterHistory, tuple[Hashable, Verdict]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def is_due(self) -> bool:
        """Note [Passes are examined less and less often]

        Reading the trace takes time in proportion to its length, and it grows with every pass. So
        only passes 1, 2, 4, 8 and so on read it, which keeps the total linear. The others reuse a
        verdict wherever the graph's facts are the same as they were then.
        """
        return self.passes & (self.passes - 1) == 0


def _delivery_probe(graph: C.GraphQuery) -> C.DeliveryProbe | None:
    """None under compiled autograd, which cannot trace a hook of ours."""
    return None if compiles_autograd() else C.DeliveryProbe(graph, flags.may_read_devices())


class GradCall:
    """A call of autograd.grad. It is probed as it runs, and judged only if a step follows."""

    def __init__(self, call: BackwardCall) -> None:
        graph = C.GraphQuery(find_endpoints(call.outputs))
        self.call, self.size, self.probe = call, graph.size(), _delivery_probe(graph)

    def finish(self, error: BaseException | None) -> None:
        # With is_grads_batched, the flags are batched too, and cannot be read outside the call.
        if self.probe and any(map(is_batched, self.probe.finish())):
            self.probe = None


class Pass:
    """`frozen` keeps the verdicts on frozen parameters, which no later step changes."""

    def __init__(
        self,
        evidence: Evidence,
        histories: Sequence[ParameterHistory],
        site: CallSite,
        frozen: dict[ParameterHistory, Verdict],
    ) -> None:
        self.evidence, self._histories = evidence, histories
        self._site, self._frozen = site, frozen
        self._causes = Diagnosis(evidence)
        self._opaque: list[int] = []  # the inputs that the pass itself must settle
        self._probe: C.DeliveryProbe | None = None
        self.batch = flags.Batch()
        self.finite: PassCheck | None = None
        #: Optimizer steps that are taken inside this pass wait here, until it has been judged.
        self.steps: list[Callable[[], None]] = []
        site.passes += 1
        self.is_due = site.is_due
        self._verdicts = [self._verdict(index) for index in range(len(histories))]

    def _verdict(self, index: int) -> Verdict:
        facts, history = self.evidence.facts[index], self._histories[index]
        if not facts.wants_gradient:
            if history not in self._frozen:
                self._frozen[history] = self._decide(index)
            return self._frozen[history]
        state = facts.fed, facts.live, facts.open, facts.opaque is None
        if all(state) and facts.maker is None:
            return REACHED
        earlier = self._site.verdicts.get(history)
        if not self._site.is_due:
            if earlier and earlier[0] == state:
                return earlier[1]
            if history.turn.reached and not facts.fed and self._site.passes > 8:
                # An earlier pass reached it, as happens to an expert, so the cause does not matter.
                return unknown.partial_trace()
        if facts.opaque and facts.fed:
            self._opaque.append(index)
        verdict = self._decide(index)
        self._site.verdicts[history] = state, verdict
        return verdict

    def _decide(self, index: int, seen: observed.Observed | None = None) -> Verdict:
        return self._causes.decide(Case(self.evidence, index, seen))

    def start(self) -> None:
        """Call if the engine is about to run this pass."""
        if self._opaque or self._without_values():
            self._probe = _delivery_probe(self.evidence.graph)

    def adopt(self, earlier: GradCall) -> None:
        """Call if the pass has run already. A write in place may since have changed its graph."""
        if earlier.size == self.evidence.graph.size():
            self._probe = earlier.probe

    def _without_values(self) -> list[int]:
        """The inputs that seem to be reached, and have yet to show a gradient other than zeros."""
        return [
            index
            for index, history in enumerate(self._histories)
            if history.is_whole
            and self._verdicts[index].is_sound
            and not (history.score.had_values or history.turn.arrived)
        ]

    def cancel(self) -> None:
        if self._probe:
            self._probe.finish()
        if self.finite:
            self.finite.finish(None)

    def finish(self, fills_grad: bool) -> None:
        """Without `fills_grad`, it was a call of autograd.grad, and the step is about to come."""
        if self._probe:
            self.batch.add(self._probe.finish(), self._settle)
        if self.finite:
            self.finite.finish(self.batch)
        held = (subject.held for subject in self.evidence.subjects)
        grads = [x.grad if isinstance(x, Tensor) and x.is_leaf else None for x in held]
        arrived: dict[int, bool | None] = {}
        without_values = self._without_values()
        for index in without_values:
            if (grad := grads[index]) is not None:
                self.batch.ask(grad, functools.partial(arrived.__setitem__, index))
        self.batch.read()
        self._find_suspects(
            [i for i in without_values if self._verdicts[i].is_sound and not arrived.get(i)]
        )
        for index, history in enumerate(self._histories if fills_grad else ()):
            history.turn.was_filled |= grads[index] is not None
            history.turn.arrived |= bool(arrived.get(index))
        for history, verdict in zip(self._histories, self._verdicts, strict=True):
            history.add_pass(verdict)

    def _settle(self, values: list[int]) -> None:
        assert self._probe is not None
        evidence = self.evidence
        self._probe.correct(evidence.graph, list(map(bool, values)))
        for index, facts in self._delivered(self._opaque):
            seen = observed.delivered(facts)
            is_unread = seen.gradient == "values" and not self.batch.may_read
            if is_unread and not self._verdicts[index].is_sound:
                continue  # a tensor arrived, but it may be all zeros
            history, verdict = self._histories[index], self._decide(index, seen)
            self._verdicts[index] = verdict
            self._site.verdicts[history] = self._site.verdicts[history][0], verdict

    def _delivered(self, indices: list[int]) -> Iterator[tuple[int, C.GraphFacts]]:
        inputs = [self.evidence.inputs[index] for index in indices]
        return zip(indices, self.evidence.graph.facts(inputs, None), strict=True)

    def _find_suspects(self, indices: list[int]) -> None:
        for index, facts in self._delivered(indices if self._site.is_due else []):
            case, turn = Case(self.evidence, index, facts=facts), self._histories[index].turn
            turn.suspect = turn.suspect or zeros.suspect(case)
