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
class _KeptGraph:
    """A measurement of the graph that one variable keeps alive."""

    graph: C.HeldGraph
    tensors: int
    slots: int  # the variable's tensors, with or without a graph
    is_spent: bool
    size: int  # in bytes, with the tensors themselves


class KeptGraphs(Check):
    """Warns of variables that keep old graphs alive.

    A variable leaks if, from one measurement to the next, its graph grows and keeps its oldest
    node. The graph must also be spent: a backward pass has freed some of it, or a step has changed
    a weight that it leads to. A graph that is still to be used, as an episode's is, is no leak.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._found: set[str] = set()  # the names of the variables already reported
        #: For each optimizer, the step of the last measurement and its result for each variable.
        self._before: dict[object, tuple[int, dict[str, _KeptGraph]]] = {}
        self._last_pass = 0

    def after_pass(self, running: BackwardPass) -> Iterable[LogEntry]:
        """Search for leaks if the program has no optimizer, and so may update weights by hand."""
        log = self.loop.log
        is_by_hand = running.may_read_grads and not log.steps and not self.loop.roster.optimizers()
        if not is_by_hand:
            return ()
        return self._find_leaks(None, running.bound, log.passes + 1)

    def after_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Search for leaks after a step, if tracing is on."""
        first = next(iter(step.bound), None)
        if not (first and self.loop.recorder):
            return ()
        return self._find_leaks(first, step.bound, step.number)

    def checkup(self, step: OptimizerStep) -> Iterable[LogEntry]:
        return self.after_step(step)

    def _find_leaks(self, key: object, bound: Bound, step: int) -> Iterator[LogEntry]:
        """Measure the graph behind each of the program's variables, and warn of those that leak.

        This measures only at steps 2, 3, 4, 8, 16 and so on, which keeps the total cost linear.
        `key` stands for the optimizer: it is its first weight, or None for updates by hand.
        """
        last_step, before = self._before.get(key, (0, {}))
        is_due = step == 3 or (step >= 2 and step.bit_length() > last_step.bit_length())
        if not is_due or self.loop.log.passes == self._last_pass:
            return
        self._last_pass, stack = self.loop.log.passes, frames.stack()
        models, recorder = self.loop.models_of(bound), self.loop.recorder
        stepped = [subject.held for subject in bound.values()]
        found = variables.in_frames(stack, models)
        now = {name: _measure(keeper, stepped) for name, keeper in found.items()}
        self._before.pop(key, None)
        self._before = dict(list(self._before.items())[-7:])  # a loop may make many optimizers
        self._before[key] = step, now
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


def _measure(keeper: variables.Keeper, stepped: list[Endpoint]) -> _KeptGraph:
    """Measure the graph that a variable keeps. It is spent too if it leads to a stepped weight."""
    graph = C.HeldGraph(keeper.tensors)
    plain = {id(t): t for t in keeper.tensors if not t.is_nested and t.layout == torch.strided}
    size = sum(tensor.numel() * tensor.element_size() for tensor in plain.values())
    is_spent = graph.is_spent or any(W.reach([*keeper.tensors], [*stepped], None)[0])
    return _KeptGraph(graph, len(keeper.tensors), keeper.slots, is_spent, graph.bytes + size)


def _leaks(before: _KeptGraph, now: _KeptGraph) -> bool:
    """Return whether a spent graph has grown between two measurements and kept its oldest node."""
    # A container of fixed size that is still filling up will stop growing.
    is_filling_up = now.tensors > before.tensors and now.slots == before.slots
    has_grown = now.graph.nodes > before.graph.nodes and not is_filling_up
    return before.is_spent and has_grown and now.graph.oldest == before.graph.oldest


class _GrowingGraph(NamedTuple):
    """A measurement of one variable's graph, taken while forward passes run with no backward."""

    graph: C.HeldGraph
    tensors: int
    leaves: set[int]  # the ids of those that are Parameters
    growths: int  # how often it has grown with the same oldest node and the same leaves


class _Suspect(NamedTuple):
    """A variable whose graph keeps growing, and that no backward pass has used so far."""

    verdict: Verdict
    leaves: set[int]
    newest: int  # the sequence number of the next node, when it was found


@dataclasses.dataclass(frozen=True)
class Unused(UrgentEntry):
    """A variable gathers graphs that no backward pass uses."""


class UnusedGraphs(Check):
    """Warns of variables that gather graphs which no backward pass uses.

    A variable outside any module's forward is suspect if its graph grows twice, keeps its oldest
    node and gains no weight: the program runs one model again and again.

    An episode does that too. So a suspect is cleared by any backward pass that reaches back that
    far, and is a leak only once one of its weights is stepped, or the program ends.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._graphs: dict[str, _GrowingGraph] = {}
        self._suspects: dict[str, _Suspect] = {}
        #: The variables that a pass has cleared. They stay cleared, since the program may stop in
        #: the middle of a later episode.
        self._used: set[str] = set()

    def begin(self, hooks: Hooks) -> None:
        self._long_forwards = LongForwards(self.loop, hooks.guarded(self._in_long_forward))
        hooks.listen(patches.after_eval, self._long_forwards.on_eval)
        self.loop.events.traced_call.append(self._long_forwards.begin_again)

    def at_end(self, has_died: bool) -> Iterator[LogEntry]:
        """Report the remaining suspects.

        A program that has died in the middle of training may have meant to use them, so none is
        reported then.
        """
        if self.loop.observer:
            self._long_forwards.close()
        models = self.loop.roster.models().values()
        if not has_died or not all(model.training for model in models):
            yield from (Unused(suspect.verdict) for suspect in self._suspects.values())

    def _in_long_forward(self, recorder: C.Recorder) -> None:
        """Measure the variables outside any module's forward, and suspect those that grow."""
        stack, before, self._graphs = frames.stack(), self._graphs, {}
        calls = [n for n, frame in enumerate(stack) if frame.f_code is nn.Module.__call__.__code__]
        if calls:
            stack = stack[calls[-1] + 1 :]
        found = variables.in_frames(stack)
        for name, keeper in found.items():
            with contextlib.suppress(ValueError):  # inside a transform, which hides the graph
                self._graphs[name] = _measure_growth(keeper, before.get(name))
        growing = [found[name] for name, each in self._graphs.items() if each.growths >= 2]
        newest = torch._C._autograd._get_sequence_nr()
        for related in variables.by_graph(variables.distinct(growing)):
            if any(before[each.name].growths >= 2 or each.name in self._used for each in related):
                continue
            verdicts = []
            for keeper in related:
                now, last = self._graphs[keeper.name], before[keeper.name]
                path, site = keeper.culprit(now.tensors > last.tensors, stack, recorder)
                verdicts.append(suspicious.unused(path, site, now.graph.nodes, now.graph.bytes))
            name, verdict = related[0].name, suspicious.as_one(verdicts).stripped()
            self._suspects[name] = _Suspect(verdict, self._graphs[name].leaves, newest)
            self.loop.events.each_call.add(self._at_each_call)
            self.loop.events.each_step.add(self._at_each_step)

    def _at_each_call(self, call: BackwardCall) -> None:
        """Clear the suspects that this call of the engine reaches back to."""
        tensors = [each for each in find_endpoints(call.outputs) if isinstance(each, torch.Tensor)]
        try:
            oldest = C.HeldGraph(tensors).oldest if tensors else 0
        except ValueError:
            oldest = 0
        self._used.update(name for name, each in self._suspects.items() if oldest <= each.newest)
        self._suspects = {n: each for n, each in self._suspects.items() if n not in self._used}

    def _at_each_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        """Report the suspects whose graphs lead to a weight that this step has a gradient for."""
        held = optimizers.held_by(step.optimizer)
        fed = {id(each) for each in held if grad_of(each) is not None}
        for name in [name for name, each in self._suspects.items() if each.leaves & fed]:
            yield Unused(self._suspects.pop(name).verdict)
        if not self._suspects:
            self.loop.events.each_call.discard(self._at_each_call)
            self.loop.events.each_step.discard(self._at_each_step)

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Warn of unused graphs, unless another warning already names their variables.

        Say nothing if the run has crashed or has a cut, since a graph behind a cut is unused
        because of that.
        """
        verdicts = (draft.verdict_on(weight.record.identity) for weight in log.weights.values())
        if not (log.crash or any(verdict and verdict.is_cut for verdict in verdicts)):
            for unused in log.seen(Unused):
                named = {name for each in draft.warnings for name in each.variant.split("\n")}
                if named.isdisjoint(unused.verdict.variant.split("\n")):
                    draft.warnings.append(unused.verdict)


def _measure_growth(keeper: variables.Keeper, last: _GrowingGraph | None) -> _GrowingGraph:
    """Measure a variable's graph, and count whether it has grown since the `last` measurement."""
    graph = C.HeldGraph(keeper.tensors)
    found = C.GraphQuery([*keeper.tensors]).leaves()
    leaves = {id(each) for each in found if isinstance(each, nn.Parameter)}
    growths = 0
    if last and (last.graph.oldest, last.leaves) == (graph.oldest, leaves) and not graph.is_spent:
        growths = last.growths
        if graph.nodes > last.graph.nodes:
            growths += 1
    return _GrowingGraph(graph, len(keeper.tensors), leaves, growths)


_FIRST_NODES = 8
#: The most ops in a trace that a call of eval() opens while tracing is off.
_MOST_OPS = 50_000


class LongForwards:
    """Calls `inspect` with the trace, ever more rarely, while nodes are made and no pass runs.

    The first call comes after 8 nodes, the next after 12 more, then 18 more and so on. A pass
    begins the count again and leaves the distance as it is, so a loop's own forward passes are soon
    too short. The 1st, 2nd, 3rd, 4th, 6th, 8th eval() and so on reset the distance.
    """

    def __init__(self, loop: Loop, inspect: Callable[[C.Recorder], None]) -> None:
        self._loop, self._inspect, self._nodes = loop, inspect, _FIRST_NODES
        self._eval_after = -1  # the pass that the last call of eval() followed
        #: The module whose eval() has reset the distance, and the distance before that.
        self._before_eval: tuple[weakref.ref[nn.Module], int] | None = None
        self._own: RollingTrace | None = None
        self.begin_again()

    def begin_again(self, call: BackwardCall | None = None) -> None:
        """Count the nodes from zero again, if tracing is on."""
        if recorder := self._loop.recorder:
            self._schedule(recorder)

    def close(self, call: BackwardCall | None = None) -> None:
        """End the trace that `on_eval` has opened, if there is one."""
        self._loop.events.each_call.discard(self.close)
        if self._own:
            self._own.__exit__()
            self._own = None

    def on_eval(self, module: nn.Module) -> None:
        """Reset the distance if this eval() is due, and open a trace if tracing is off.

        Only the first eval() after each pass counts.
        """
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
            self._schedule(recorder)

    def _schedule(self, recorder: C.Recorder) -> None:
        """Have the recorder call back after the current distance, and then again and again."""

        def callback() -> None:
            if self._before_eval and getattr(self._before_eval[0](), "training", False):
                # The evaluation is over, and these nodes are those of a training step.
                self._nodes, self._before_eval = max(self._nodes, self._before_eval[1]), None
            else:
                self._nodes += self._nodes // 2
                self._inspect(recorder)
            self._schedule(recorder)

        recorder.call_after(self._nodes, callback)
