"""Notice when a pass brings something that the roster does not know, and have it looked for."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from gradwalk._checks.check import Loop
from gradwalk._core.fsdp import is_flat_parameter
from gradwalk._evidence.variables import Variables
from gradwalk._extension.load import C
from gradwalk._session.finders import Finder, Scene
from gradwalk._session.schedule import Schedule
from gradwalk._torch import frames
from gradwalk._weights.weight import Bound

_MOST_STRANGERS = 100_000


class Discovery:
    def __init__(self, loop: Loop, finder: Finder, schedule: Schedule) -> None:
        self._loop, self._finder, self._schedule = loop, finder, schedule
        self.needs_search = True
        #: The parameters that a search has not taken up: the id, and whether a pass reached it.
        self._strangers: set[tuple[int, bool]] = set()
        self._modules: tuple[C.Recorder | None, int] = None, 0  # how many of a trace's are known
        self._newest = -1  # the number of the last weight that `take_new_weights` has given
        self._has_new = False

    def weights_of(self, graph: C.GraphQuery, leaves: list[Tensor], recorder: C.Recorder) -> Bound:
        """Those of each model that the pass reaches, or may where the graph does not show it."""
        loop, roster = self._loop, self._loop.roster
        known = self._modules[1] if self._modules[0] is recorder else 0
        ran = [reference() for reference in recorder.modules(known)]
        self._modules = recorder, known + len(ran)
        own = [p for module in ran if module is not None for p in module._parameters.values()]
        parameters = [*((t, True) for t in leaves), *((t, False) for t in own)]
        if self.needs_search or self._unknown(parameters):
            roster.everything()  # a model may have been given new ones
            if self.needs_search or self._unknown(parameters):
                self._search(leaves, recorder)
            if len(self._strangers) > _MOST_STRANGERS:
                self._strangers.clear()
            self._strangers |= self._unknown(parameters)
        for model in {w.model for w in map(roster.weight_of, own) if w and w.model}:
            loop.log.note_run(model.number)
        is_hidden = graph.has_checkpoint() or any(map(is_flat_parameter, leaves))
        bound = roster.everything() if is_hidden else {}
        bound |= roster.owning(leaves)
        for holder in {weight.holder for weight in bound if weight.holder}:
            self._schedule.expect(holder)
        return bound

    def take_new_weights(self) -> Bound:
        """Those that searches have found since the last call."""
        if not self._has_new:
            return {}
        new = {w: s for w, s in self._loop.roster.everything().items() if w.number > self._newest}
        self._newest, self._has_new = max((w.number for w in new), default=self._newest), False
        return new

    def _unknown(self, tensors: Sequence[tuple[object, bool]]) -> set[tuple[int, bool]]:
        roster = self._loop.roster
        new = {
            (id(t), is_fed) for t, is_fed in tensors if _is_weight(t) and not roster.weight_of(t)
        }
        return new - self._strangers

    def _search(self, leaves: list[Tensor], recorder: C.Recorder) -> None:
        ran = [reference() for reference in recorder.modules()]
        self._finder.search(Scene(Variables(frames.stack()), ran, leaves))
        self.needs_search, self._has_new = False, True
        # An optimizer of another test or cell may never step.
        for holder in () if self._loop.log.has_bystanders else self._loop.roster.holders():
            self._schedule.expect(holder)


def _is_weight(tensor: object) -> bool:
    return issubclass(type(tensor), nn.Parameter) or "_is_param" in C.attributes_of(tensor)
