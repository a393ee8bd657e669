"""Judge one backward pass of a loop: before it runs by its graph, and then by what it delivered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from gradwalk._diagnosis.causes import unknown
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.verdict import REACHED, Verdict
from gradwalk._evidence import observed
from gradwalk._evidence.case import Case, Evidence
from gradwalk._extension.load import C
from gradwalk._torch import flags
from gradwalk._torch.compiler import compiles_autograd
from gradwalk._watch.parameter_history import ParameterHistory, Turn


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


class Pass:
    """`frozen` keeps the verdicts on frozen parameters, which no later step changes."""

    def __init__(
        self,
        evidence: Evidence,
        histories: Sequence[ParameterHistory],
        site: CallSite,
        frozen: dict[ParameterHistory, Verdict],
    ) -> None:
        self._evidence, self._histories = evidence, histories
        self._site, self._frozen = site, frozen
        self._diagnosis = Diagnosis(evidence)
        self._opaque: list[int] = []  # the inputs that the pass itself must settle
        self._probe: C.DeliveryProbe | None = None
        self.batch = flags.Batch()
        #: Optimizer steps that are taken inside this pass wait here, until it has been judged.
        self.steps: list[Callable[[], None]] = []
        site.passes += 1
        self._verdicts = [self._verdict(index) for index in range(len(histories))]

    def _verdict(self, index: int) -> Verdict:
        facts, history = self._evidence.facts[index], self._histories[index]
        if not facts.wants_gradient:
            if history not in self._frozen:
                self._frozen[history] = self._decide(index)
            return self._frozen[history]
        state = facts.fed, facts.live, facts.open, facts.opaque is None, facts.raiser is None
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
        return self._diagnosis.decide(Case(self._evidence, index, seen))

    def probe(self) -> None:
        """Call if the engine is about to run this pass."""
        if self._opaque and not compiles_autograd():  # which cannot trace a hook of ours
            self._probe = C.DeliveryProbe(self._evidence.graph, self.batch.may_read)

    def cancel(self) -> None:
        if self._probe:
            self._probe.finish()

    def finish(self, fills_grad: bool) -> None:
        if self._probe:
            self.batch.add(self._probe.finish(), self._settle)
        for subject, history in zip(self._evidence.subjects, self._histories, strict=True):
            is_news = history.is_whole and not (history.score.had_values or history.turn.arrived)
            held = subject.held
            if fills_grad and is_news and isinstance(held, Tensor) and held.grad is not None:
                self.batch.ask(held.grad, functools.partial(_note_arrival, history.turn))
        self.batch.read()
        for history, verdict in zip(self._histories, self._verdicts, strict=True):
            history.add_pass(verdict)
        for step in self.steps:
            step()

    def _settle(self, values: list[bool]) -> None:
        assert self._probe is not None
        evidence = self._evidence
        self._probe.correct(evidence.graph, values)
        delivered = evidence.graph.facts([evidence.inputs[index] for index in self._opaque], None)
        for index, facts in zip(self._opaque, delivered, strict=True):
            seen = observed.delivered(facts)
            is_unread = seen.gradient == "values" and not self.batch.may_read
            if is_unread and not self._verdicts[index].is_sound:
                continue  # a tensor arrived, but it may be all zeros
            history, verdict = self._histories[index], self._decide(index, seen)
            self._verdicts[index] = verdict
            self._site.verdicts[history] = self._site.verdicts[history][0], verdict


def _note_arrival(turn: Turn, has_values: bool | None) -> None:
    turn.arrived |= bool(has_values)
