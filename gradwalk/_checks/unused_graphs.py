"""Find a variable that gathers the graphs of forward passes which no backward pass ever uses."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import kept
from gradwalk._causes.verdict import Verdict
from gradwalk._checks.check import Check, Loop
from gradwalk._core.arguments import find_endpoints
from gradwalk._evidence import keepers, optimizers
from gradwalk._extension.load import C
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting
from gradwalk._torch import frames
from gradwalk._torch.patches import BackwardCall
from gradwalk._weights.weight import Holder, grad_of


class _Look(NamedTuple):
    graph: C.HeldGraph
    tensors: int
    leaves: set[int]  # the ids of those that are Parameters
    growths: int  # in a row


class _Suspect(NamedTuple):
    verdict: Verdict
    leaves: set[int]
    newest: int  # the sequence number of the next node, when it was found


@dataclasses.dataclass(frozen=True)
class Unused(Alarm):
    pass


class UnusedGraphs(Check):
    """A variable outside any module's forward is suspect if its graph grows twice, keeps its oldest
    node and gains no weight: the program runs one model again and again.

    An episode does that too. So it is cleared by any backward pass that reaches back so far, and
    is a leak only once one of its weights is stepped, or the program ends.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._looks: dict[str, _Look] = {}
        self._suspects: dict[str, _Suspect] = {}
        self._used: set[str] = set()  # the program may stop in the middle of a later episode

    def in_long_forward(self, recorder: C.Recorder) -> None:
        stack, before, self._looks = frames.stack(), self._looks, {}
        calls = [n for n, frame in enumerate(stack) if frame.f_code is nn.Module.__call__.__code__]
        stack = stack[calls[-1] + 1 :] if calls else stack
        found = keepers.in_frames(stack)
        for name, keeper in found.items():
            with contextlib.suppress(ValueError):  # inside a transform, which hides the graph
                self._looks[name] = _look_at(keeper, before.get(name))
        growing = [found[name] for name, look in self._looks.items() if look.growths >= 2]
        newest = torch._C._autograd._get_sequence_nr()
        for keeper in keepers.distinct(growing):
            look, last = self._looks[keeper.name], before[keeper.name]
            if last.growths < 2 and keeper.name not in self._used:
                path, site = keeper.culprit(look.tensors > last.tensors, stack, recorder)
                verdict = kept.unused(path, site, look.graph.nodes, look.graph.bytes).stripped()
                self._suspects[keeper.name] = _Suspect(verdict, look.leaves, newest)
                self.loop.each_step.add(self)

    def at_each_call(self, call: BackwardCall) -> None:
        tensors = [each for each in find_endpoints(call.outputs) if isinstance(each, torch.Tensor)]
        try:
            oldest = C.HeldGraph(tensors).oldest if tensors else 0
        except ValueError:
            oldest = 0
        self._used.update(name for name, each in self._suspects.items() if oldest <= each.newest)
        self._suspects = {n: each for n, each in self._suspects.items() if n not in self._used}

    def at_each_step(self, holder: Holder, optimizer: Optimizer) -> None:
        held = {id(each) for each in optimizers.held_by(optimizer) if grad_of(each) is not None}
        for name in [name for name, each in self._suspects.items() if each.leaves & held]:
            self.loop.log.see(holder.steps + 1, Unused(self._suspects.pop(name).verdict))
        if not self._suspects:
            self.loop.each_step.discard(self)

    def at_end(self, has_died: bool) -> Iterator[Sighting]:
        """A program that has died in the middle of training may have meant to use them."""
        models = self.loop.roster.models().values()
        if not has_died or not all(model.training for model in models):
            yield from (Unused(suspect.verdict) for suspect in self._suspects.values())

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Behind a cut, a graph is unused because of that."""
        verdicts = (draft.verdict_on(weight.record.identity) for weight in log.weights.values())
        if not (log.crash or any(verdict and verdict.is_cut for verdict in verdicts)):
            named = {warning.variant for warning in draft.warnings}
            found = {each.verdict.variant: each.verdict for each in log.seen(Unused)}
            draft.warnings += (verdict for name, verdict in found.items() if name not in named)


def _look_at(keeper: keepers.Keeper, last: _Look | None) -> _Look:
    graph = C.HeldGraph(keeper.tensors)
    found = C.GraphQuery([*keeper.tensors]).leaves()
    leaves, growths = {id(each) for each in found if isinstance(each, nn.Parameter)}, 0
    if last and (last.graph.oldest, last.leaves) == (graph.oldest, leaves) and not graph.is_spent:
        growths = last.growths + (graph.nodes > last.graph.nodes)
    return _Look(graph, len(keeper.tensors), leaves, growths)
