"""Find the variables through which the graphs of earlier steps stay alive."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import kept
from gradwalk._causes.verdict import Verdict, site_of
from gradwalk._checks.check import Check, Loop, Pass, Step
from gradwalk._core.arguments import Endpoint
from gradwalk._evidence import source
from gradwalk._evidence.trace import Recording, Site
from gradwalk._evidence.variables import Variables
from gradwalk._extension.load import C, W
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting
from gradwalk._report.finding import Place
from gradwalk._torch import frames
from gradwalk._torch.modules import own_name, unregistered
from gradwalk._weights.weight import Bound


@dataclasses.dataclass
class _Keeper:
    """A variable, or a container with all that is in it."""

    name: str
    owner: type | None  # of the object that has it as an attribute
    paths: list[str] = dataclasses.field(default_factory=list)
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    slots: int = 0  # its tensors, with or without a graph


@dataclasses.dataclass(frozen=True)
class _Measure:
    graph: C.HeldGraph
    tensors: int
    slots: int
    step: int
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
        self._before: dict[object, dict[str, _Measure]] = {}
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
        is_due = step == 3 or (step >= 2 and step & (step - 1) == 0)
        if not is_due or self.loop.log.passes == self._last_pass:
            return
        self._last_pass, stack = self.loop.log.passes, frames.stack()
        models, recorder = self.loop.models_of(bound), self.loop.recorder
        stepped = [subject.held for subject in bound.values()]
        keepers = _keepers(stack, models)
        now = {name: _measure(keeper, step, stepped) for name, keeper in keepers.items()}
        before = self._before.pop(optimizer, {})
        self._before = dict(list(self._before.items())[-7:])  # a loop may make many optimizers
        self._before[optimizer] = now
        leaks = [name for name in now if name in before and _leaks(before[name], now[name])]
        for index, name in enumerate(leaks):
            earlier, later = (
                [keepers[n] for n in ns] for ns in (leaks[:index], leaks[index + 1 :])
            )
            if name not in self._found and not _repeats(keepers[name], earlier, later):
                verdict = _verdict(keepers[name], before[name], now[name], stack, recorder)
                self._found.add(name)
                yield Kept(verdict.stripped())


def _keepers(stack: list[FrameType], models: Sequence[nn.Module]) -> dict[str, _Keeper]:
    hooks: dict[str, object] = {
        f"(a hook on {name or type(module).__name__})": hook
        for model in models
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    }
    variables, keepers = Variables(stack, hooks), dict[str, _Keeper]()

    def add(path: str, tensor: Tensor, owner: type | None) -> None:
        name = path.partition("[")[0]
        keeper = keepers.setdefault(name, _Keeper(name, owner))
        keeper.slots += 1
        if C.has_grad_fn(tensor):
            keeper.paths.append(path)
            keeper.tensors.append(tensor)

    for model in models:
        label = variables.names.get(id(model), type(model).__name__)
        for prefix, module in model.named_modules():
            for name, tensor in unregistered(module):
                attribute, _, inner = name.partition(".")
                own = own_name(model, f"{prefix}.{attribute}".lstrip("."))
                add(f"{label}.{own}" + f"[{inner}]" * bool(inner), tensor, type(module))
    for path, tensor, owner in variables.paths:
        add(path, tensor, owner)
    return {name: keeper for name, keeper in keepers.items() if keeper.tensors}


def _file_of(kind: type | None) -> str | None:
    try:
        return inspect.getsourcefile(kind) if kind else None
    except (TypeError, OSError):
        return None


def _measure(keeper: _Keeper, step: int, stepped: list[Endpoint]) -> _Measure:
    graph = C.HeldGraph(keeper.tensors)
    plain = {id(t): t for t in keeper.tensors if not t.is_nested and t.layout == torch.strided}
    size = sum(tensor.numel() * tensor.element_size() for tensor in plain.values())
    is_spent = graph.is_spent or any(W.reach([*keeper.tensors], [*stepped], None)[0])
    return _Measure(graph, len(keeper.tensors), keeper.slots, step, is_spent, graph.bytes + size)


def _leaks(before: _Measure, now: _Measure) -> bool:
    is_filling_up = now.tensors > before.tensors and now.slots == before.slots  # a bounded set
    has_grown = now.graph.nodes > before.graph.nodes and not is_filling_up
    return before.is_spent and has_grown and now.graph.oldest == before.graph.oldest


def _repeats(keeper: _Keeper, earlier: list[_Keeper], later: list[_Keeper]) -> bool:
    """Whether it is another name for one of these leaks, or follows from one as an average does."""
    own = set(map(id, keeper.tensors))
    if any(not own.isdisjoint(map(id, other.tensors)) for other in earlier):
        return True
    chains: list[Endpoint] = [
        other.tensors[0]
        for other in (*earlier, *later)
        if len(other.tensors) == 1 and id(other.tensors[0]) not in own
    ]
    return bool(chains) and any(W.reach([*keeper.tensors], chains, None)[0])


def _verdict(
    keeper: _Keeper,
    before: _Measure,
    now: _Measure,
    stack: list[FrameType],
    recorder: C.Recorder | None,
) -> Verdict:
    def site_that_made(tensor: Tensor) -> Site:
        [facts] = C.GraphQuery([]).facts([tensor], None)
        recording = Recording(recorder) if recorder else None
        return site_of(recording.op_of(facts.maker) if recording and facts.maker else None)

    growth = now.graph.nodes - before.graph.nodes, now.size - before.size, now.step - before.step
    if now.tensors > before.tensors:
        site = _where_it_is_added(keeper, stack) or site_that_made(keeper.tensors[-1])
        return kept.kept(keeper.name, site, True, *growth)
    sizes = [C.HeldGraph([tensor]).nodes for tensor in keeper.tensors]
    longest = sizes.index(max(sizes))
    return kept.kept(keeper.paths[longest], site_that_made(keeper.tensors[longest]), False, *growth)


def _where_it_is_added(keeper: _Keeper, stack: list[FrameType]) -> Site | None:
    """No op runs there, so this goes by the source. Of several, the nearest to a running line."""
    users, _ = frames.users_first(stack)
    files = dict.fromkeys((*(frame.f_code.co_filename for frame in users), _file_of(keeper.owner)))
    candidates = source.places_that_add_to(keeper.name.rpartition(".")[2], filter(None, files))

    def distance(place: Place) -> float:
        own = (f for f in users if f.f_code.co_filename == place.file)
        inside = (f for f in own if place.function.rpartition(".")[2] in (f.f_code.co_name, ""))
        return min((abs(frame.f_lineno - place.line) for frame in inside), default=float("inf"))

    ranked = sorted(candidates, key=distance)
    is_clear = len(ranked) == 1 or (ranked and distance(ranked[0]) < distance(ranked[1]))
    return Site(ranked[0]) if is_clear else None
