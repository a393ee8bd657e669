"""Find a program's names for tensors, modules and optimizers, and which variables keep graphs."""

from __future__ import annotations

import dataclasses
import inspect
import re
import types
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.subjects import Subject, parameters_of
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.report.finding import Place
from gradwalk._debug.torch_ import frames, objects
from gradwalk._debug.torch_.objects import is_module, outermost, own_name, unregistered
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.load import C, W

T = TypeVar("T")

#: How far the search goes into lists, dicts and attributes. It never scans the heap.
_MAX_DEPTH, _MAX_OBJECTS = 3, 20_000
_PLAIN = {bool, int, float, str, type(None)}
#: pytest and IPython run the user's code, and hold much that is no part of it, such as the fixtures
#: of other tests. A worker of xdist runs its main loop under the name `__channelexec__`.
_HOSTS = ("_pytest", "pluggy", "xdist", "execnet", "__channelexec__", "IPython", "ipykernel")
#: The names under which IPython keeps the values of earlier cells.
_OUTPUTS = re.compile(r"_{1,3}|_\d+|_oh|Out")


class Variables:
    """The objects that can be reached from the variables of some frames, with their names.

    It holds references to what it found, so keep it only for a moment.
    """

    def __init__(self, stack: Iterable[types.FrameType], *more: dict[str, object]) -> None:
        self._found: dict[int, object] = {}
        self.names: dict[int, str] = {}  # by id; only names from the user's own code
        #: Every name of a tensor in the user's code, with the class that it was found through.
        self.paths: list[tuple[str, Tensor, type | None]] = []
        users, libraries = frames.users_first(
            f for f in stack if str(f.f_globals.get("__name__")).partition(".")[0] not in _HOSTS
        )
        scopes = [
            *map(frames.variables, users),
            *{id(f.f_globals): f.f_globals for f in users}.values(),
            *more,
        ]
        self._search(scopes, keeps_names=True)
        #: The optimizers that the user's own code can reach.
        self.optimizers = [
            cast(Optimizer, x) for x in self._found.values() if objects.is_a(x, Optimizer)
        ]
        self._library_scopes = list(map(frames.variables, libraries))  # searched on first need

    def of_type(self, kind: type[T]) -> list[T]:
        """Return the objects of a type, searching the frames of libraries as well."""
        self._search(self._library_scopes, keeps_names=False)
        self._library_scopes = []
        return [found for found in self._found.values() if objects.is_a(found, kind)]  # type: ignore[misc]

    def all_names(self) -> dict[int, str]:
        """Return `names`, with the names of the named modules' parameters added."""
        names = dict(self.names)
        for module in filter(is_module, self.of_type(nn.Module)):
            prefix = self.names.get(id(module))
            if not prefix:
                continue
            for parameter in parameters_of(module, f"{prefix}."):
                # A parameter's own name says more than that of a list which holds it.
                known = names.get(id(parameter.value))
                if known is None or "[" in known:
                    names[id(parameter.value)] = parameter.name
        return names

    def subjects(self, tensors: Sequence[Endpoint]) -> list[Subject]:
        """Name each tensor as the program does, or else by its position."""
        names, functorch, subjects = self.all_names(), torch._C._functorch, []
        for index, tensor in enumerate(tensors):
            inner = tensor
            while isinstance(inner, Tensor) and functorch.is_gradtrackingtensor(inner):
                inner = functorch.get_unwrapped(inner)
            name = names.get(id(inner))
            subjects.append(Subject.of(name or f"inputs[{index}]", tensor, name is not None))
        return subjects

    def _search(self, scopes: Iterable[dict[str, object]], keeps_names: bool) -> None:
        """Record the objects in the scopes and, breadth first, the objects inside those."""
        queue: list[tuple[str, object, int, type | None]] = [
            (name, value, 0, None)
            for scope in scopes
            for name, value in list(_without_outputs(scope).items())
            if type(name) is str and not name.startswith("__")
        ]
        entered: set[int] = set()
        for name, value, depth, owner in queue:
            self._found[id(value)] = value
            if objects.is_a(value, (Tensor, nn.Module, Optimizer)):
                if keeps_names and name != "self":
                    # `agent.actor` says more than `self.actor`.
                    known = self.names.setdefault(id(value), name)
                    if known.startswith("self.") and not name.startswith("self."):
                        self.names[id(value)] = name
                    if objects.is_a(value, Tensor):
                        self.paths.append((name, cast(Tensor, value), owner))
                if name != "self":
                    continue
            if depth < _MAX_DEPTH and id(value) not in entered and len(queue) < _MAX_OBJECTS:
                entered.add(id(value))
                owner = type(value) if objects.own_dict(value) else owner
                queue += [(path, each, depth + 1, owner) for path, each in _members(name, value)]


def _members(name: str, value: object) -> list[tuple[str, object]]:
    """Return the items and attributes of a value that may hold tensors, each with its path."""
    items = objects.items(value)
    attributes = objects.attributes(value) + objects.bound_into(value)
    by_key = [(f"{name}[{key!r}]", item) for key, item in items if type(item) not in _PLAIN]
    by_attribute = [
        (f"{name}.{key}", member)
        for key, member in attributes
        if type(member) not in _PLAIN and key != "_modules"
    ]
    return by_key + by_attribute


def _without_outputs(scope: dict[str, object]) -> dict[str, object]:
    """Return the scope without the variables in which IPython keeps the values of cells."""
    if "_oh" not in scope:
        return scope
    return {name: value for name, value in list(scope.items()) if not _OUTPUTS.fullmatch(name)}


@dataclasses.dataclass
class Keeper:
    """A variable that keeps tensors with graphs. A container counts as one with its contents."""

    name: str
    owner: type | None  # the class of the object that has it as an attribute
    paths: list[str] = dataclasses.field(default_factory=list)
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    slots: int = 0  # the number of its tensors, with or without a graph

    def shares_with(self, other: Keeper) -> bool:
        """Return whether the two keep a tensor in common."""
        return not set(map(id, self.tensors)).isdisjoint(map(id, other.tensors))

    def repeats(self, earlier: Sequence[Keeper], later: Sequence[Keeper]) -> bool:
        """Return whether reporting this keeper would only repeat one of the others.

        It may be another name for an earlier one, or be computed from any one, as an average is.
        """
        chains: list[Endpoint] = [
            other.tensors[0]
            for other in (*earlier, *later)
            if len(other.tensors) == 1 and not self.shares_with(other)
        ]
        is_alias = any(map(self.shares_with, earlier))
        return is_alias or any(W.reach([*self.tensors], chains, None)[0])

    def culprit(
        self, is_collecting: bool, stack: list[FrameType], recorder: C.Recorder | None
    ) -> tuple[str, Site]:
        """Return the name to report for this keeper, and the line that makes it grow.

        `is_collecting` says that it gains tensors. Otherwise one tensor's graph is growing.
        """

        def made_at(tensor: Tensor) -> Site:
            maker = Recording(recorder).maker_of(tensor) if recorder else None
            return maker.site if maker else Site()

        if is_collecting:
            return self.name, _where_it_is_added(self, stack) or made_at(self.tensors[-1])
        sizes = [C.HeldGraph([each]).nodes for each in self.tensors]
        largest = sizes.index(max(sizes))
        return self.paths[largest], made_at(self.tensors[largest])


def distinct(leaks: Sequence[Keeper]) -> list[Keeper]:
    """Return the leaks that do not merely repeat another."""
    return [each for n, each in enumerate(leaks) if not each.repeats(leaks[:n], leaks[n + 1 :])]


def by_graph(leaks: Sequence[Keeper]) -> list[list[Keeper]]:
    """Group the leaks whose graphs share nodes, as the lists of one rollout do."""

    def nodes(keepers: Iterable[Keeper]) -> int:
        return C.HeldGraph([tensor for keeper in keepers for tensor in keeper.tensors]).nodes

    groups: list[list[Keeper]] = []
    for leak in leaks:
        related = [each for each in groups if nodes([*each, leak]) < nodes(each) + nodes([leak])]
        groups = [each for each in groups if not any(each is other for other in related)]
        groups.append([*(keeper for each in related for keeper in each), leak])
    return groups


def in_frames(stack: list[FrameType], models: Sequence[nn.Module] = ()) -> dict[str, Keeper]:
    """Return the variables of the stack that keep a graph, by name.

    This includes the state of optimizers, and the attributes and hooks of `models`. If no models
    are given, it includes the attributes of the modules that are found.
    """
    hooks: dict[str, object] = {
        f"(a hook on {name or type(module).__name__})": hook
        for model in models
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    }
    variables, keepers = Variables(stack, hooks), dict[str, Keeper]()

    def add(path: str, tensor: Tensor, owner: type | None) -> None:
        name = path.partition("[")[0]
        keeper = keepers.setdefault(name, Keeper(name, owner))
        keeper.slots += 1
        if C.has_grad_fn(tensor):
            keeper.paths.append(path)
            keeper.tensors.append(tensor)

    if not models:
        models = outermost(list(filter(is_module, variables.of_type(nn.Module))))
    for model in models:
        label = variables.names.get(id(model), type(model).__name__)
        for prefix, module in model.named_modules():
            for name, tensor in unregistered(module):
                attribute, _, inner = name.partition(".")
                own = own_name(model, f"{prefix}.{attribute}".lstrip("."))
                subscript = f"[{inner}]" if inner else ""
                add(f"{label}.{own}{subscript}", tensor, type(module))
    for optimizer in variables.optimizers:
        label = variables.names.get(id(optimizer), "optimizer")
        for position, state in objects.items(C.attributes_of(optimizer).get("state")):
            for key, value in objects.items(state):
                if objects.is_a(value, Tensor):
                    add(f"{label}.state.{key}[{position}]", cast(Tensor, value), type(optimizer))
    for path, tensor, owner in variables.paths:
        add(path, tensor, owner)
    return {name: keeper for name, keeper in keepers.items() if keeper.tensors}


def _file_of(kind: type | None) -> str | None:
    """Return the source file of a class, or None if that is unknown."""
    try:
        return inspect.getsourcefile(kind) if kind else None
    except (TypeError, OSError):
        return None


def _where_it_is_added(keeper: Keeper, stack: list[FrameType]) -> Site | None:
    """Return the line that adds tensors to a container, or None if that is unclear.

    No op runs on that line, so this searches the source. Of several lines, it takes the one that is
    nearest to a running line.
    """
    users, _ = frames.users_first(stack)
    files = dict.fromkeys((*(frame.f_code.co_filename for frame in users), _file_of(keeper.owner)))
    candidates = source.places_that_add_to(keeper.name.rpartition(".")[2], filter(None, files))

    def distance(place: Place) -> float:
        own = (f for f in users if f.f_code.co_filename == place.file)
        inside = (f for f in own if place.function.rpartition(".")[2] in (f.f_code.co_name, ""))
        return min((abs(frame.f_lineno - place.line) for frame in inside), default=float("inf"))

    ranked = sorted(candidates, key=distance)
    if not ranked:
        return None
    is_clear = len(ranked) == 1 or distance(ranked[0]) < distance(ranked[1])
    return Site(ranked[0]) if is_clear else None
