"""Find the variables through which the graphs of earlier steps stay alive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import torch

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import kept
from gradwalk._checks.check import Check, Loop, Pass, Step
from gradwalk._core.arguments import Endpoint
from gradwalk._evidence import keepers
from gradwalk._extension.load import C, W
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting
from gradwalk._torch import frames
from gradwalk._weights.weight import Bound


@dataclasses.dataclass(frozen=True)
class _Measure:
    graph: C.HeldGraph
    tensors: int
    slots: int
    is_spent: bool
    size: int  # in bytes, with the tensors themselves


@dataclasses.dataclass(frozen=True)
class Kept(Alarm):
    pass


class KeptGraphs(Check):
    """A variable leaks if, from one look to the next, its graph grows and keeps its oldest node.

    The graph must also be spent: a backward pass has freed some of it, or a step has changed a
    weight that it leads to. One that is still to be used, as an episode's is, is no leak.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._found: set[str] = set()
        self._before: dict[object, tuple[int, dict[str, _Measure]]] = {}  # with the step
        self._last_pass = 0

    def after_pass(self, running: Pass) -> Iterable[Sighting]:
        """The program may update its weights by hand."""
        log = self.loop.log
        is_by_hand = running.may_read_grads and not log.steps and not self.loop.roster.holders()
        return self._look(None, running.bound, log.passes + 1) if is_by_hand else ()

    def after_step(self, step: Step) -> Iterable[Sighting]:
        first = next(iter(step.bound), None)
        if first is None:
            return ()
        return self._look(first, step.bound, self.loop.log.weights[first.number].steps + 1)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        for each, span in log.seen(Kept).items():
            draft.warnings.append(dataclasses.replace(each.verdict, step=span.first))

    def _look(self, optimizer: object, bound: Bound, step: int) -> Iterator[Sighting]:
        """Looks at steps 2, 3, 4, 8, 16 and so on, which keeps the total cost linear."""
        last_step, before = self._before.get(optimizer, (0, {}))
        is_due = step == 3 or (step >= 2 and step.bit_length() > last_step.bit_length())
        if not is_due or self.loop.log.passes == self._last_pass:
            return
        self._last_pass, stack = self.loop.log.passes, frames.stack()
        models, recorder = self.loop.models_of(bound), self.loop.recorder
        stepped = [subject.held for subject in bound.values()]
        found = keepers.in_frames(stack, models)
        now = {name: _measure(keeper, stepped) for name, keeper in found.items()}
        self._before.pop(optimizer, None)
        self._before = dict(list(self._before.items())[-7:])  # a loop may make many optimizers
        self._before[optimizer] = step, now
        leaks = [found[n] for n in now if n in before and _leaks(before[n], now[n])]
        for keeper in keepers.distinct(leaks):
            if (name := keeper.name) not in self._found:
                self._found.add(name)
                old, new = before[name], now[name]
                is_collecting = new.tensors > old.tensors
                path, site = keeper.culprit(is_collecting, stack, recorder)
                growth = new.graph.nodes - old.graph.nodes, new.size - old.size, step - last_step
                yield Kept(kept.kept(path, site, is_collecting, *growth).stripped())


def _measure(keeper: keepers.Keeper, stepped: list[Endpoint]) -> _Measure:
    graph = C.HeldGraph(keeper.tensors)
    plain = {id(t): t for t in keeper.tensors if not t.is_nested and t.layout == torch.strided}
    size = sum(tensor.numel() * tensor.element_size() for tensor in plain.values())
    is_spent = graph.is_spent or any(W.reach([*keeper.tensors], [*stepped], None)[0])
    return _Measure(graph, len(keeper.tensors), keeper.slots, is_spent, graph.bytes + size)


def _leaks(before: _Measure, now: _Measure) -> bool:
    is_filling_up = now.tensors > before.tensors and now.slots == before.slots  # a bounded set
    has_grown = now.graph.nodes > before.graph.nodes and not is_filling_up
    return before.is_spent and has_grown and now.graph.oldest == before.graph.oldest
