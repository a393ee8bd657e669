"""Find the models, optimizers and variable names of a program that never mentions gradwalk."""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._diagnosis import optimizers
from gradwalk._diagnosis.subjects import Subject, parameters_of
from gradwalk._torch.frames import user_frames
from gradwalk._torch.modules import is_initialised, registered

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    """Every instance in the process. By type, since isinstance would wake lazy proxies."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_optimizers() -> list[Optimizer]:
    return [found for found in live(Optimizer) if "param_groups" in vars(found)]


def variable_names(frames: Sequence[FrameType]) -> dict[int, str]:
    """By id, what the program calls each tensor and module that its frames can see."""
    names: dict[int, str] = {}
    scopes = [frame.f_locals for frame in frames] + [frame.f_globals for frame in frames]
    named = [
        (name, value)
        for scope in scopes
        for name, value in list(scope.items())
        if not name.startswith("__")
    ]
    for name, value in (*named, *(member for pair in named for member in _members(*pair))):
        if issubclass(type(value), Tensor | nn.Module) and names.get(id(value), "self") == "self":
            names[id(value)] = name
    return names


def _members(name: str, value: object) -> Iterator[tuple[str, object]]:
    if type(value) is list or type(value) is tuple:
        yield from ((f"{name}[{i}]", member) for i, member in enumerate(value[:1000]))
    elif isinstance(value, dict) and len(value) < 10_000:
        yield from ((f"{name}[{key!r}]", member) for key, member in value.items())
    elif name == "self":
        yield from (
            (f"self.{key}", member) for key, member in getattr(value, "__dict__", {}).items()
        )


class Program:
    """The outermost modules that hold what the optimizers train or, with none, those given."""

    def __init__(
        self,
        trained_by: Sequence[Optimizer],
        ran: Iterable[weakref.ref[nn.Module]] = (),
        frames: Sequence[FrameType] | None = None,
    ) -> None:
        self._optimizers = trained_by
        self.names = variable_names(user_frames() if frames is None else frames)
        held = optimizers.held_ids(*trained_by)
        running = {id(module()) for module in ran}
        modules = [module for module in live(nn.Module) if is_initialised(module)]
        inner = {id(member) for module in modules for _, member in registered(module)}
        roots = [module for module in modules if id(module) not in inner]
        holding = [root for root in roots if any(id(s.held) in held for s in parameters_of(root))]
        # With no optimizer, or one whose tensors have all been replaced, what ran is all there is.
        self.models = holding or [
            root for root in roots if any(id(m) in running for m in root.modules())
        ]
        self.models.sort(key=lambda model: -sum(1 for _ in model.parameters()))

    def parameters(self) -> list[Subject]:
        subjects: dict[str, Subject] = {}
        seen: set[int] = set()
        used: collections.Counter[str] = collections.Counter()
        for model in self.models:
            name = self.names.get(id(model), "self")
            name = type(model).__name__ if name == "self" else name
            used[name] += 1
            prefix = (
                f"{name}{used[name] if used[name] > 1 else ''}." if len(self.models) > 1 else ""
            )
            fresh = [
                subject for subject in parameters_of(model, prefix) if id(subject.held) not in seen
            ]
            seen.update(id(subject.held) for subject in fresh)
            subjects.update((subject.name, subject) for subject in fresh)
        return list(subjects.values())

    def strays(self, parameters: Sequence[Subject]) -> list[Subject]:
        found = optimizers.strays(parameters, self._optimizers)
        for subject in found:
            subject.name = self.names.get(id(subject.value), subject.name)
        return found
