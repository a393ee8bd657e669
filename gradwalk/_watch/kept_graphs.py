"""Find the variables through which the graphs of earlier steps stay alive."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from gradwalk._causes.rules import kept
from gradwalk._causes.verdict import Verdict, site_of
from gradwalk._evidence import source
from gradwalk._evidence.arguments import Endpoint
from gradwalk._evidence.trace import Recording, Site
from gradwalk._extension.load import C
from gradwalk._report.finding import Place
from gradwalk._torch import frames
from gradwalk._torch.modules import own_name, unregistered
from gradwalk._watch.hosts import OwnVariables


@dataclasses.dataclass
class _Holder:
    """A variable, or a container with all that is in it."""

    name: str
    owner: type | None  # of the object that has it as an attribute
    paths: list[str] = dataclasses.field(default_factory=list)
    tensors: list[Tensor] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Measure:
    graph: C.HeldGraph
    tensors: int
    step: int
    is_spent: bool
    size: int  # in bytes, with the tensors themselves


class KeptGraphs:
    """A variable leaks if, from one look to the next, its graph grows and keeps its oldest node.

    The graph must also be spent: a backward pass has freed some of it, or a step has changed a
    weight that it leads to. One that is still to be used, as an episode's is, is no leak.
    """

    def __init__(self) -> None:
        self._found: dict[str, Verdict] = {}
        self._before: dict[object, dict[str, _Measure]] = {}
        self._last_pass = 0

    @property
    def warnings(self) -> list[Verdict]:
        return list(self._found.values())

    def add_step(
        self,
        optimizer: object,
        stepped: list[Tensor],
        step: int,
        passes: int,
        models: Sequence[nn.Module],
        recorder: C.Recorder | None,
    ) -> None:
        """Looks at steps 2, 3, 4, 8, 16 and so on, which keeps the total cost linear."""
        is_due = step == 3 or (step >= 2 and step & (step - 1) == 0)
        if not is_due or passes == self._last_pass:
            return
        self._last_pass, stack = passes, frames.stack()
        holders = _holders(stack, models)
        now = {name: _measure(holder, step, stepped) for name, holder in holders.items()}
        before, self._before = (
            self._before.pop(optimizer, {}),
            dict(list(self._before.items())[-7:]),
        )
        self._before[optimizer] = now
        leaks = [name for name in now if name in before and _leaks(before[name], now[name])]
        for index, name in enumerate(leaks):
            earlier, later = (
                [holders[n] for n in ns] for ns in (leaks[:index], leaks[index + 1 :])
            )
            if name not in self._found and not _repeats(holders[name], earlier, later):
                verdict = _verdict(holders[name], before[name], now[name], stack, recorder)
                self._found[name] = dataclasses.replace(verdict, step=step)


def _holders(stack: list[FrameType], models: Sequence[nn.Module]) -> dict[str, _Holder]:
    variables, holders = OwnVariables(stack), dict[str, _Holder]()

    def add(path: str, tensor: Tensor, owner: type | None) -> None:
        if C.has_grad_fn(tensor):
            name = path.partition("[")[0]
            holder = holders.setdefault(name, _Holder(name, owner))
            holder.paths.append(path)
            holder.tensors.append(tensor)

    for model in models:
        label = variables.names.get(id(model), type(model).__name__)
        for prefix, module in model.named_modules():
            for name, tensor in unregistered(module):
                attribute, _, inner = name.partition(".")
                own = own_name(model, f"{prefix}.{attribute}".lstrip("."))
                add(f"{label}.{own}" + f"[{inner}]" * bool(inner), tensor, type(module))
    for path, tensor, owner in variables.paths:
        add(path, tensor, owner)
    return holders


def _file_of(kind: type | None) -> str | None:
    try:
        return inspect.getsourcefile(kind) if kind else None
    except (TypeError, OSError):
        return None


def _measure(holder: _Holder, step: int, stepped: list[Tensor]) -> _Measure:
    graph = C.HeldGraph(holder.tensors)
    plain = {id(t): t for t in holder.tensors if not t.is_nested and t.layout == torch.strided}
    size = sum(tensor.numel() * tensor.element_size() for tensor in plain.values())
    is_spent = graph.is_spent or any(C.reach([*holder.tensors], [*stepped], None)[0])
    return _Measure(graph, len(holder.tensors), step, is_spent, graph.bytes + size)


def _leaks(before: _Measure, now: _Measure) -> bool:
    has_grown = now.graph.nodes > before.graph.nodes
    return before.is_spent and has_grown and now.graph.oldest == before.graph.oldest


def _repeats(holder: _Holder, earlier: list[_Holder], later: list[_Holder]) -> bool:
    """Whether it is another name for one of these leaks, or follows from one as an average does."""
    own = set(map(id, holder.tensors))
    if any(not own.isdisjoint(map(id, other.tensors)) for other in earlier):
        return True
    chains: list[Endpoint] = [
        other.tensors[0]
        for other in (*earlier, *later)
        if len(other.tensors) == 1 and id(other.tensors[0]) not in own
    ]
    return bool(chains) and any(C.reach([*holder.tensors], chains, None)[0])


def _verdict(
    holder: _Holder,
    before: _Measure,
    now: _Measure,
    stack: list[FrameType],
    recorder: C.Recorder | None,
) -> Verdict:
    def site_that_made(tensor: Tensor) -> Site:
        [facts] = C.GraphQuery([]).facts([tensor], None)
        recording = Recording(recorder, [], []) if recorder else None
        return site_of(recording.op_of(facts.maker) if recording and facts.maker else None)

    growth = now.graph.nodes - before.graph.nodes, now.size - before.size, now.step - before.step
    if now.tensors > before.tensors:
        site = _where_it_is_added(holder, stack) or site_that_made(holder.tensors[-1])
        return kept.kept(holder.name, site, True, *growth)
    sizes = [C.HeldGraph([tensor]).nodes for tensor in holder.tensors]
    longest = sizes.index(max(sizes))
    return kept.kept(holder.paths[longest], site_that_made(holder.tensors[longest]), False, *growth)


def _where_it_is_added(holder: _Holder, stack: list[FrameType]) -> Site | None:
    """No op runs there, so this goes by the source. Of several, the nearest to a running line."""
    users, _ = frames.users_first(stack)
    files = dict.fromkeys((*(frame.f_code.co_filename for frame in users), _file_of(holder.owner)))
    candidates = source.places_that_add_to(holder.name.rpartition(".")[2], filter(None, files))

    def distance(place: Place) -> float:
        own = (f for f in users if f.f_code.co_filename == place.file)
        inside = (f for f in own if place.function.rpartition(".")[2] in (f.f_code.co_name, ""))
        return min((abs(frame.f_lineno - place.line) for frame in inside), default=float("inf"))

    ranked = sorted(candidates, key=distance)
    is_clear = len(ranked) == 1 or (ranked and distance(ranked[0]) < distance(ranked[1]))
    return Site(ranked[0]) if is_clear else None
