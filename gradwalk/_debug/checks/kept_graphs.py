"""Find the variables that keep old graphs alive, or gather graphs which no pass ever uses."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import suspicious
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, Loop, OptimizerStep
from gradwalk._debug.evidence import optimizers, variables
from gradwalk._debug.log.log import Log, LogEntry, UrgentEntry, Warned
from gradwalk._debug.log.weight import Bound, grad_of
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._debug.trace import RollingTrace
from gradwalk._walk.arguments import Endpoint, find_endpoints
from gradwalk._walk.load import C, W


@dataclasses.dataclass(frozen=True)
class _Measure:
    graph: C.HeldGraph
    tensors: int
    slots: int
    is_spent: bool
    size: int  # in bytes, with the tensors themselves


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

    def after_pass(self, running: BackwardPass) -> Iterable[LogEntry]:
        """The program may update its weights by hand."""
        log = self.loop.log
        is_by_hand = running.may_read_grads and not log.steps and not self.loop.roster.optimizers()
        return self._look(None, running.bound, log.passes + 1) if is_by_hand else ()

    def after_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        first = next(iter(step.bound), None)
        return self._look(first, step.bound, step.number) if first and self.loop.recorder else ()

    def checkup(self, step: OptimizerStep) -> Iterable[LogEntry]:
        return self.after_step(step)

    def _look(self, optimizer: object, bound: Bound, step: int) -> Iterator[LogEntry]:
        """Looks at steps 2, 3, 4, 8, 16 and so on, which keeps the total cost linear."""
        last_step, before = self._before.get(optimizer, (0, {}))
        is_due = step == 3 or (step >= 2 and step.bit_length() > last_step.bit_length())
        if not is_due or self.loop.log.passes == self._last_pass:
            return
        self._last_pass, stack = self.loop.log.passes, frames.stack()
        models, recorder = self.loop.models_of(bound), self.loop.recorder
        stepped = [subject.held for subject in bound.values()]
        found = variables.in_frames(stack, models)
        now = {name: _measure(keeper, stepped) for name, keeper in found.items()}
        self._before.pop(optimizer, None)
        self._before = dict(list(self._before.items())[-7:])  # a loop may make many optimizers
        self._before[optimizer] = step, now
        leaks = [found[n] for n in now if n in before and _leaks(before[n], now[n])]
        for related in variables.by_graph(variables.distinct(leaks)):
            verdicts = []
            for keeper in (each for each in related if each.name not in self._found):
                self._found.add(keeper.name)
                old, new = before[keeper.name], now[keeper.name]
                is_collecting = new.tensors > old.tensors
                path, site = keeper.culprit(is_collecting, stack, recorder)
                growth = new.graph.nodes - old.graph.nodes, new.size - old.size, step - last_step
                verdicts.append(suspicious.kept(path, site, is_collecting, *growth))
            if verdicts:
                yield Warned(suspicious.as_one(verdicts).stripped())


def _measure(keeper: variables.Keeper, stepped: list[Endpoint]) -> _Measure:
    graph = C.HeldGraph(keeper.tensors)
    plain = {id(t): t for t in keeper.tensors if not t.is_nested and t.layout == torch.strided}
    size = sum(tensor.numel() * tensor.element_size() for tensor in plain.values())
    is_spent = graph.is_spent or any(W.reach([*keeper.tensors], [*stepped], None)[0])
    return _Measure(graph, len(keeper.tensors), keeper.slots, is_spent, graph.bytes + size)


def _leaks(before: _Measure, now: _Measure) -> bool:
    is_filling_up = now.tensors > before.tensors and now.slots == before.slots  # a bounded set
    has_grown = now.graph.nodes > before.graph.nodes and not is_filling_up
    return before.is_spent and has_grown and now.graph.oldest == before.graph.oldest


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
class Unused(UrgentEntry):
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

    def begin(self, hooks: Hooks) -> None:
        self._long_forwards = LongForwards(self.loop, hooks.guarded(self._in_long_forward))
        hooks.listen(patches.after_eval, self._long_forwards.on_eval)
        self.loop.events.traced_call.append(self._long_forwards.begin_again)

    def at_end(self, has_died: bool) -> Iterator[LogEntry]:
        """A program that has died in the middle of training may have meant to use them."""
        if self.loop.observer:
            self._long_forwards.close()
        models = self.loop.roster.models().values()
        if not has_died or not all(model.training for model in models):
            yield from (Unused(suspect.verdict) for suspect in self._suspects.values())

    def _in_long_forward(self, recorder: C.Recorder) -> None:
        stack, before, self._looks = frames.stack(), self._looks, {}
        calls = [n for n, frame in enumerate(stack) if frame.f_code is nn.Module.__call__.__code__]
        stack = stack[calls[-1] + 1 :] if calls else stack
        found = variables.in_frames(stack)
        for name, keeper in found.items():
            with contextlib.suppress(ValueError):  # inside a transform, which hides the graph
                self._looks[name] = _look_at(keeper, before.get(name))
        growing = [found[name] for name, look in self._looks.items() if look.growths >= 2]
        newest = torch._C._autograd._get_sequence_nr()
        for related in variables.by_graph(variables.distinct(growing)):
            if any(before[each.name].growths >= 2 or each.name in self._used for each in related):
                continue
            verdicts = []
            for keeper in related:
                look, last = self._looks[keeper.name], before[keeper.name]
                path, site = keeper.culprit(look.tensors > last.tensors, stack, recorder)
                verdicts.append(suspicious.unused(path, site, look.graph.nodes, look.graph.bytes))
            name, verdict = related[0].name, suspicious.as_one(verdicts).stripped()
            self._suspects[name] = _Suspect(verdict, self._looks[name].leaves, newest)
            self.loop.events.each_call.add(self._at_each_call)
            self.loop.events.each_step.add(self._at_each_step)

    def _at_each_call(self, call: BackwardCall) -> None:
        tensors = [each for each in find_endpoints(call.outputs) if isinstance(each, torch.Tensor)]
        try:
            oldest = C.HeldGraph(tensors).oldest if tensors else 0
        except ValueError:
            oldest = 0
        self._used.update(name for name, each in self._suspects.items() if oldest <= each.newest)
        self._suspects = {n: each for n, each in self._suspects.items() if n not in self._used}

    def _at_each_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        held = optimizers.held_by(step.optimizer)
        fed = {id(each) for each in held if grad_of(each) is not None}
        for name in [name for name, each in self._suspects.items() if each.leaves & fed]:
            yield Unused(self._suspects.pop(name).verdict)
        if not self._suspects:
            self.loop.events.each_call.discard(self._at_each_call)
            self.loop.events.each_step.discard(self._at_each_step)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Behind a cut, a graph is unused because of that."""
        verdicts = (draft.verdict_on(weight.record.identity) for weight in log.weights.values())
        if not (log.crash or any(verdict and verdict.is_cut for verdict in verdicts)):
            for unused in log.seen(Unused):
                named = {name for each in draft.warnings for name in each.variant.split("\n")}
                if named.isdisjoint(unused.verdict.variant.split("\n")):
                    draft.warnings.append(unused.verdict)


def _look_at(keeper: variables.Keeper, last: _Look | None) -> _Look:
    graph = C.HeldGraph(keeper.tensors)
    found = C.GraphQuery([*keeper.tensors]).leaves()
    leaves, growths = {id(each) for each in found if isinstance(each, nn.Parameter)}, 0
    if last and (last.graph.oldest, last.leaves) == (graph.oldest, leaves) and not graph.is_spent:
        growths = last.growths + (graph.nodes > last.graph.nodes)
    return _Look(graph, len(keeper.tensors), leaves, growths)


_FIRST_NODES = 8
#: Of a trace that a call of eval() opens while tracing is off.
_MOST_OPS = 50_000


class LongForwards:
    """It calls `look` with the trace after 8 nodes, then after 12 more, 18 more and so on.

    A pass begins the count again and leaves the distance as it is, so a loop's own
    forward passes are soon too short. The 1st, 2nd, 3rd, 4th, 6th, 8th eval() and so on reset it.
    """

    def __init__(self, loop: Loop, look: Callable[[C.Recorder], None]) -> None:
        self._loop, self._look, self._nodes = loop, look, _FIRST_NODES
        self._eval_after = -1  # the pass that the last call of eval() followed
        #: The module of the call that has reset the distance, and the distance before.
        self._before_eval: tuple[weakref.ref[nn.Module], int] | None = None
        self._own: RollingTrace | None = None
        self.begin_again()

    def begin_again(self, call: BackwardCall | None = None) -> None:
        if recorder := self._loop.recorder:
            self._look_later(recorder)

    def close(self, call: BackwardCall | None = None) -> None:
        self._loop.events.each_call.discard(self.close)
        if self._own:
            self._own.__exit__()
            self._own = None

    def on_eval(self, module: nn.Module) -> None:
        loop, recorder = self._loop, self._loop.recorder
        if self._eval_after == loop.log.passes:
            return
        self._eval_after = loop.log.passes
        if loop.clock.is_due("eval"):
            if recorder is None:
                self.close()
                self._own = RollingTrace(_MOST_OPS, is_shared=False, starts_again=False)
                recorder = self._own.__enter__().recorder
                loop.events.each_call.add(self.close)
            self._before_eval = weakref.ref(module), self._nodes
            self._nodes = _FIRST_NODES
            self._look_later(recorder)

    def _look_later(self, recorder: C.Recorder) -> None:
        def callback() -> None:
            if self._before_eval and getattr(self._before_eval[0](), "training", False):
                # The evaluation is over, and these nodes are those of a training step.
                self._nodes, self._before_eval = max(self._nodes, self._before_eval[1]), None
            else:
                self._nodes += self._nodes // 2
                self._look(recorder)
            self._look_later(recorder)

        recorder.call_after(self._nodes, callback)
