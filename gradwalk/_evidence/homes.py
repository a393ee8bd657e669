"""Which module each parameter belongs to, and whether that module ran."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from gradwalk._torch.modules import registered


class Home(NamedTuple):
    name: str  # the parameter's, from the outermost module's class on
    module: nn.Module
    lineage: tuple[nn.Module, ...]  # from the outermost module to this one
    ran: bool


class Homes:
    """For each parameter in or under a given model, or a module that ran."""

    def __init__(self, models: Sequence[nn.Module], ran: Iterable[weakref.ref[nn.Module]]) -> None:
        self._ran = {id(module): module for ref in ran if (module := ref()) is not None}
        self._by_id: dict[int, Home] = {}
        self._seen: set[int] = set()
        inner = {id(member) for module in self._ran.values() for _, member in registered(module)}
        # Outermost modules first, since theirs are the names that the user knows.
        for root in (*models, *sorted(self._ran.values(), key=lambda m: id(m) in inner)):
            self._add(root)

    def of(self, parameter: object) -> Home | None:
        return self._by_id.get(id(parameter))

    def ran(self, module: nn.Module) -> bool:
        return id(module) in self._ran

    def _add(self, root: nn.Module) -> None:
        queue: list[tuple[str, tuple[nn.Module, ...]]] = [(type(root).__name__, (root,))]
        for path, lineage in queue:
            module = lineage[-1]
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            # A list of parameters is never called, so the module around it stands for it.
            is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
            ran = self.ran(lineage[-2:][0] if is_list else module)
            for name, member in registered(module):
                if isinstance(member, nn.Module):
                    queue.append((f"{path}.{name}", (*lineage, member)))
                else:
                    self._by_id.setdefault(id(member), Home(f"{path}.{name}", module, lineage, ran))
