"""The variables that hold tensors with a graph, and the lines that put those there."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from types import FrameType

from torch import Tensor, nn

from gradwalk._core.arguments import Endpoint
from gradwalk._evidence import source
from gradwalk._evidence.trace import Recording, Site
from gradwalk._evidence.variables import Variables
from gradwalk._extension.load import C, W
from gradwalk._report.finding import Place
from gradwalk._torch import frames
from gradwalk._torch.modules import is_module, outermost, own_name, unregistered


@dataclasses.dataclass
class Keeper:
    """A variable, or a container with all that is in it."""

    name: str
    owner: type | None  # of the object that has it as an attribute
    paths: list[str] = dataclasses.field(default_factory=list)
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    slots: int = 0  # its tensors, with or without a graph

    def shares_with(self, other: Keeper) -> bool:
        return not set(map(id, self.tensors)).isdisjoint(map(id, other.tensors))

    def repeats(self, earlier: Sequence[Keeper], later: Sequence[Keeper]) -> bool:
        """Whether it is another name for one of these, or follows from one as an average does."""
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
        """The name to give it, and the line that makes it grow."""

        def made_at(tensor: Tensor) -> Site:
            maker = Recording(recorder).maker_of(tensor) if recorder else None
            return maker.site if maker else Site()

        if is_collecting:
            return self.name, _where_it_is_added(self, stack) or made_at(self.tensors[-1])
        sizes = [C.HeldGraph([each]).nodes for each in self.tensors]
        largest = sizes.index(max(sizes))
        return self.paths[largest], made_at(self.tensors[largest])


def distinct(leaks: Sequence[Keeper]) -> list[Keeper]:
    return [each for n, each in enumerate(leaks) if not each.repeats(leaks[:n], leaks[n + 1 :])]


def in_frames(stack: list[FrameType], models: Sequence[nn.Module] = ()) -> dict[str, Keeper]:
    """With the attributes of `models` or, if there are none, of the modules that are found."""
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

    for model in models or outermost(list(filter(is_module, variables.of_type(nn.Module)))):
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


def _where_it_is_added(keeper: Keeper, stack: list[FrameType]) -> Site | None:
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
