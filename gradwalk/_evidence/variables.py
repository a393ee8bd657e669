"""What a program calls its tensors, modules and optimizers, found from its frames."""

from __future__ import annotations

import re
import types
from collections.abc import Iterable
from typing import TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._evidence.subjects import parameters_of
from gradwalk._torch import frames, objects
from gradwalk._torch.modules import is_module

T = TypeVar("T")

#: How far the search goes into lists, dicts and attributes. It never scans the heap.
_DEPTH, _OBJECTS = 3, 20_000
_PLAIN = (int, float, str, type(None))
#: pytest and IPython run the user's code, and hold much that is no part of it, such as the fixtures
#: of other tests. A worker of xdist runs its main loop under the name `__channelexec__`.
_HOSTS = ("_pytest", "pluggy", "xdist", "execnet", "__channelexec__", "IPython", "ipykernel")
#: The names under which IPython keeps the values of earlier cells.
_OUTPUTS = re.compile(r"_{1,3}|_\d+|_oh|Out")


class Variables:
    """It holds what it found, so keep it only for a moment."""

    def __init__(self, stack: Iterable[types.FrameType], *more: dict[str, object]) -> None:
        self._found: dict[int, object] = {}
        self.names: dict[int, str] = {}  # by id; only names from the user's own code
        #: Every such name of each tensor, with the class of the object that it was found through.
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
        self._search(map(frames.variables, libraries), keeps_names=False)

    def of_type(self, kind: type[T]) -> list[T]:
        return [found for found in self._found.values() if objects.is_a(found, kind)]  # type: ignore[misc]

    def all_names(self) -> dict[int, str]:
        """`names`, with those of the named modules' parameters."""
        names = dict(self.names)
        for module in filter(is_module, self.of_type(nn.Module)):
            prefix = self.names.get(id(module))
            for parameter in parameters_of(module, f"{prefix}.") if prefix else ():
                # A parameter's own name says more than that of a list which holds it.
                if "[" in names.get(id(parameter.value), "["):
                    names[id(parameter.value)] = parameter.name
        return names

    def _search(self, scopes: Iterable[dict[str, object]], keeps_names: bool) -> None:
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
                    if self.names.setdefault(id(value), name).startswith(
                        "self."
                    ) and not name.startswith("self."):
                        self.names[id(value)] = name
                    if objects.is_a(value, Tensor):
                        self.paths.append((name, cast(Tensor, value), owner))
                if name != "self":
                    continue
            if depth < _DEPTH and id(value) not in entered and len(queue) < _OBJECTS:
                entered.add(id(value))
                owner = type(value) if objects.attributes(value) else owner
                queue += [(path, each, depth + 1, owner) for path, each in _members(name, value)]


def _members(name: str, value: object) -> list[tuple[str, object]]:
    members = [(f"{name}[{key!r}]", member) for key, member in objects.items(value)]
    members += [(f"{name}.{key}", m) for key, m in objects.attributes(value) if key != "_modules"]
    members += [(f"{name}.{key}", m) for key, m in objects.bound_into(value)]
    return [pair for pair in members if not objects.is_a(pair[1], _PLAIN)]


def _without_outputs(scope: dict[str, object]) -> dict[str, object]:
    if "_oh" not in scope:
        return scope
    return {name: value for name, value in list(scope.items()) if not _OUTPUTS.fullmatch(name)}
