"""Find what would make a backward pass raise, with the ops and the names of tensors behind it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from gradwalk._debug.evidence import variables
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Op, Recording, Site
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.torch_ import frames
from gradwalk._debug.torch_.objects import is_lazy, is_module, own_name
from gradwalk._walk.load import C


@dataclasses.dataclass(frozen=True)
class Reuse:
    """How a backward pass reaches a part of the graph that an earlier pass has already run."""

    facts: C.Reuse
    made: Op | None
    used: Op | None
    earlier_pass: Site
    kept_in: Sequence[str]  # the variables that hold a result of the op that made the tensor


@dataclasses.dataclass
class Fault:
    """A C.Fault whose op numbers have been looked up. _C.pyi says what each field means."""

    obstacle: C.Obstacle
    inputs: list[int]
    op: Op | None = None
    forward_op: Op | None = None
    tensor_name: str | None = None
    write: Op | None = None
    writes_view: bool = False
    writes_weight: bool = False
    reuse: Reuse | None = None
    carried: Sequence[Op] = ()
    is_only_way: bool = False  # some weight that an optimizer holds is used only behind it


class TensorNames:
    """Finds the program's names for saved tensors.

    Tensors are matched by their version counter, which views share with their base.
    """

    def __init__(self, subjects: Sequence[Subject], models: Sequence[nn.Module]) -> None:
        self._subjects, self._models = subjects, models

    def get(self, obstacle: C.Obstacle) -> str | None:
        """Return the name of the saved tensor at an obstacle, if the program has one for it."""
        return self._by_counter.get(obstacle.counter) if obstacle.counter else None

    def keeping(self, made: Op | None, recording: Recording) -> list[str]:
        """Return up to three variables that hold a result of the op `made`.

        A later result of the same call counts too, since it has taken the first one's place.
        """
        makers = ((path, recording.maker_of(tensor)) for path, tensor in self._with_graphs)
        if made is None or made.site.instruction is None:
            return []
        wanted = made.site.instruction
        matching = (path for path, op in makers if op and op.site.instruction == wanted)
        return list(itertools.islice(matching, 3))

    @functools.cached_property
    def _with_graphs(self) -> list[tuple[str, Tensor]]:
        """Return the path and the last tensor of each variable on the stack that keeps a graph."""
        found = variables.in_frames(frames.stack()).values()
        return [(keeper.paths[-1], keeper.tensors[-1]) for keeper in found]

    @functools.cached_property
    def _by_counter(self) -> dict[int, str]:
        """Map version counters to names. Subjects win over modules' members, then variables."""
        variables = Variables(frames.stack())
        named: list[tuple[str, object]] = [(s.name, s.value) for s in self._subjects if s.is_named]
        prefixes = {id(model): "" for model in self._models}
        prefixes |= {key: f"{name}." for key, name in variables.names.items()}
        for model in (*self._models, *variables.of_type(nn.Module)):
            if id(model) in prefixes and is_module(model):
                members = (*model.named_parameters(), *model.named_buffers())
                named += [(prefixes[id(model)] + own_name(model, n), t) for n, t in members]
        tensors = [t for t in variables.of_type(Tensor) if id(t) in variables.names]
        tensors.sort(key=lambda tensor: tensor._is_view())  # a base says more than its views
        named += [(variables.names[id(tensor)], tensor) for tensor in tensors]
        return {
            C.version_counter(tensor): name
            for name, tensor in reversed(named)
            if isinstance(tensor, Tensor) and not is_lazy(tensor)
        }


def find(
    obstacles: C.Obstacles,
    recorder: C.Recorder | None,
    names: TensorNames,
    spares_own_pass: bool = False,
) -> list[Fault]:
    """Return the faults behind the obstacles, with their ops if there is a trace.

    See csrc/query/fault_search.h for `spares_own_pass`.
    """
    if not obstacles:
        return []
    recording = Recording(recorder) if recorder else None
    faults = obstacles.faults(recording.query if recording else None, spares_own_pass)
    return [_looked_up(fault, recording, names) for fault in faults]


def _looked_up(fault: C.Fault, recording: Recording | None, names: TensorNames) -> Fault:
    """Turn a C.Fault into a Fault. With no recording, only the tensor's name is added."""
    name = names.get(fault.obstacle)
    if recording is None:
        return Fault(fault.obstacle, fault.inputs, tensor_name=name)
    op, write, reuse = recording.op_or_none, fault.write, fault.reuse
    found = Fault(fault.obstacle, fault.inputs, op(fault.op), op(fault.forward_op), name)
    found.carried = list(map(recording.op, fault.carried))
    if write:
        found.write = op(write.op)
        found.writes_view, found.writes_weight = write.is_view, write.is_weight
    if reuse:
        made, earlier_pass = op(reuse.made), recording.site(reuse.pass_site)
        kept_in = names.keeping(made, recording)
        found.reuse = Reuse(reuse, made, op(reuse.used), earlier_pass, kept_in)
    return found
