"""Find the models and optimizers that a watch is about. Each host picks one of the finders."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.checks.check import Loop
from gradwalk._debug.checks.outside import Outside
from gradwalk._debug.evidence import optimizers, placement
from gradwalk._debug.evidence.subjects import Subject, described, parameters_of
from gradwalk._debug.evidence.variables import Variables
from gradwalk._debug.log.log import Holding, Log, Role, WatchGap
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Bound, Model
from gradwalk._debug.torch_ import frames
from gradwalk._debug.torch_.objects import is_module, outermost
from gradwalk._walk.load import C
from gradwalk._walk.parameters import any_in_fsdp, is_flat_parameter


class Scene(NamedTuple):
    """Where to look. It holds what it found, so keep it only for a moment."""

    variables: Variables
    ran: Sequence[nn.Module | None]  # None for one that is gone
    leaves: Sequence[Tensor]  # of the loss


class Finder(Protocol):
    def begin(self, log: Log, roster: Roster) -> None: ...
    def owns_thread(self) -> bool:
        """Whether all training on the calling thread belongs to the loop."""

    def accepts_all(self, is_on_own_thread: bool) -> bool:
        """Whether any optimizer belongs to the loop, whatever it holds."""

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool: ...
    def search(self, scene: Scene) -> None:
        """Called before a pass, if it has something that the roster does not know."""


class Given:
    """For `watch` and `audit`. Without `given` optimizers, it finds those of the model."""

    def __init__(self, model: nn.Module, given: Sequence[Optimizer] | None) -> None:
        self._module, self._given, self._thread = model, given, threading.get_ident()

    def begin(self, log: Log, roster: Roster) -> None:
        self._log, self._roster, self._thread = log, roster, threading.get_ident()
        log.is_model_given = True
        self._model = roster.add_model(self._module, "")
        for optimizer in self._given or ():
            roster.add_optimizer(optimizer)

    def owns_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def accepts_all(self, is_on_own_thread: bool) -> bool:
        return is_on_own_thread and self._given is None

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool:
        if self.accepts_all(is_on_own_thread):
            return True
        own = optimizers.held_ids(*self._given or ())
        own.update(id(subject.held) for subject in parameters_of(self._module))
        return not own.isdisjoint(optimizers.held_ids(optimizer))

    def search(self, scene: Scene) -> None:
        roster, others = self._roster, _optimizers_in(scene)
        for optimizer in others if self._given is None else ():
            if not roster.handle_of(optimizer) and self.accepts(optimizer, False):
                roster.add_optimizer(optimizer)
        for module in _modules_in(scene, self._module):
            _add_engine(roster, module, [self._model])
        roster.bind(self._model)
        names = optimizers.attribute_names(self._module)
        for number, optimizer in enumerate(self._given or ()):
            roster.add_loose(optimizer, f"optimizer{number or ''}", names)
        held = optimizers.held_ids(*others)
        for leaf in _strangers(scene, roster):
            name = names.get(id(leaf))
            if (
                name is None
                and self._given
                and isinstance(leaf, nn.Parameter)
                and id(leaf) not in held
            ):
                known = (each.record.role for each in self._log.weights.values())
                name = f"unregistered.{sum(role is Role.UNREGISTERED for role in known)}"
            if name:
                roster.add_bare(Subject.of(name, leaf), Role.UNREGISTERED, self._model)
            elif self._log.is_predicted and not isinstance(leaf, nn.Parameter):
                self._log.see(1, Outside(described(leaf), is_model=False))


class Everywhere:
    """For code that was not written for gradwalk: the models whose weights its optimizers hold.

    A test or a cell `has_bystanders`: the models of other tests and cells are within its reach.
    """

    def __init__(self, has_bystanders: bool = False) -> None:
        self._has_bystanders = has_bystanders

    def begin(self, log: Log, roster: Roster) -> None:
        self._log, self._roster = log, roster
        log.has_bystanders = self._has_bystanders

    def owns_thread(self) -> bool:
        return True

    def accepts_all(self, is_on_own_thread: bool) -> bool:
        return True

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool:
        return True

    def search(self, scene: Scene) -> None:
        roster, names = self._roster, scene.variables.names
        for optimizer in _optimizers_in(scene):
            if not roster.handle_of(optimizer):
                roster.add_optimizer(optimizer)
        others = self._adopt_models(scene)
        for number, optimizer in enumerate(roster.optimizers().values()):
            roster.add_loose(optimizer, f"optimizer{number or ''}", names)
        strangers = _strangers(scene, roster)
        for model, module in roster.models().items() if strangers else ():
            attributes = optimizers.attribute_names(module)
            for leaf in (leaf for leaf in strangers if id(leaf) in attributes):
                roster.add_bare(Subject.of(attributes[id(leaf)], leaf), Role.UNREGISTERED, model)
        for leaf in _strangers(scene, roster):
            if id(leaf) in others:
                self._log.see(1, Outside(others[id(leaf)], is_model=True))
            elif self._has_bystanders and isinstance(leaf, nn.Parameter) and None in scene.ran:
                self._log.gaps[WatchGap.LOST_MODEL] = ""

    def _adopt_models(self, scene: Scene) -> dict[int, str]:
        """Returns the labels of the other modules, by the ids of their parameters."""
        roster, known = self._roster, self._roster.models()
        own = set(map(id, known.values()))
        found = _modules_in(scene)
        parts: dict[int, list[Subject]] = {}
        roots = outermost([module for module in found if id(module) not in own])
        for root in roots:
            with contextlib.suppress(Exception):  # it may override the way to its parameters
                parts[id(root)] = parameters_of(root)
        roots = sorted((r for r in roots if id(r) in parts), key=lambda r: -len(parts[id(r)]))
        ran, leaves = set(map(id, scene.ran)), set(map(id, scene.leaves))

        def has_leaf(root: nn.Module) -> bool:
            return any(id(subject.value) in leaves for subject in parts[id(root)])

        def is_used(root: nn.Module) -> bool:
            return has_leaf(root) or not ran.isdisjoint(map(id, root.modules()))

        chosen = [
            root
            for root in roots
            if placement.trained_by(root) or any(roster.is_held(s.held) for s in parts[id(root)])
        ]
        # With no optimizer, or one that holds only masters, what was used is all there is.
        trains_tensors = any(map(roster.is_held, scene.leaves))  # as a picture, through a network
        is_all_there_is = not (chosen or known or trains_tensors)
        if is_all_there_is or (
            self._has_bystanders and not self._log.steps and (chosen or not trains_tensors)
        ):
            used = list(filter(is_used, roots))
            chosen += used if set(map(id, used)).isdisjoint(map(id, chosen)) else ()
        elif not (roster.optimizers() or self._log.steps):
            chosen += filter(has_leaf, roots)
        others: dict[int, str] = {}
        for root in (*chosen, *roots):
            label = scene.variables.names.get(id(root)) or type(root).__name__
            new = [s for s in parts[id(root)] if not self._is_parameter(s.held)]
            if new and any(root is each for each in chosen):
                roster.add_model(root, label)
            others |= dict.fromkeys((id(subject.value) for subject in new), label)
        for module in found:
            _add_engine(roster, module, roster.models())
        return others

    def _is_parameter(self, tensor: object) -> bool:
        weight = self._roster.weight_of(tensor)
        return weight is not None and weight.role is Role.PARAMETER


def _optimizers_in(scene: Scene) -> list[Optimizer]:
    """Return the optimizers in reach. A wrapper, such as Accelerate's, stands for what it wraps."""
    found = scene.variables.of_type(Optimizer)
    wrapped = [inner for each in found for inner in vars(each).values()]
    unique = {id(each): each for each in (*found, *wrapped) if issubclass(type(each), Optimizer)}
    return [each for each in unique.values() if optimizers.is_built(each)]


def _modules_in(scene: Scene, *more: nn.Module) -> list[nn.Module]:
    found = (*more, *scene.variables.of_type(nn.Module), *scene.ran)
    return list({id(module): module for module in found if is_module(module)}.values())


def _add_engine(roster: Roster, module: nn.Module, models: Iterable[Model]) -> None:
    optimizer, tensors = placement.trained_by(module) or (None, [])
    own = {weight.model for weight in map(roster.weight_of, tensors) if weight}
    if optimizer and (trained := [model for model in models if model in own]):
        handle = roster.add_optimizer(optimizer)
        handle.behind_masters.update(trained)
        roster.hold(handle, map(id, tensors), Holding.FLAT_MASTER)


def _strangers(scene: Scene, roster: Roster) -> list[Tensor]:
    """The leaves of the loss that no known model or optimizer has."""
    unknown = (t for t in scene.leaves if not (roster.weight_of(t) or roster.is_held(t)))
    return [leaf for leaf in unknown if not any_in_fsdp([leaf])]


_MOST_STRANGERS = 100_000


class Discovery:
    """Notices when a pass brings something that the roster does not know, and looks for it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.needs_search = True
        #: The parameters that a search has not taken up: the id, and whether a pass reached it.
        self._strangers: set[tuple[int, bool]] = set()
        self._modules: tuple[C.Recorder | None, int] = None, 0  # how many of a trace's are known
        self._newest = -1  # the number of the last weight that `take_new_weights` has given
        self._has_new = False

    def on_new_trace(self) -> None:
        self._modules = None, 0

    def weights_of(self, finder: Finder, graph: C.GraphQuery, recorder: C.Recorder) -> Bound:
        """Those of each model that the pass reaches, or may where the graph does not show it."""
        loop, roster, leaves = self._loop, self._loop.roster, graph.leaves()
        known = self._modules[1] if self._modules[0] is recorder else 0
        ran = [reference() for reference in recorder.modules(known)]
        self._modules = recorder, known + len(ran)
        own = [p for module in ran if module is not None for p in module._parameters.values()]
        parameters = [*((t, True) for t in leaves), *((t, False) for t in own)]
        if self.needs_search or self._unknown(parameters):
            roster.everything()  # a model may have been given new ones
            if self.needs_search or self._unknown(parameters):
                self.search(finder, leaves, [reference() for reference in recorder.modules()])
            if len(self._strangers) > _MOST_STRANGERS:
                self._strangers.clear()
            self._strangers |= self._unknown(parameters)
        for model in {w.model for w in map(roster.weight_of, own) if w and w.model}:
            loop.log.note_run(model.number)
        is_hidden = graph.has_checkpoint() or any(map(is_flat_parameter, leaves))
        bound = roster.everything() if is_hidden else {}
        bound |= roster.owning(leaves)
        for handle in {weight.optimizer_handle for weight in bound if weight.optimizer_handle}:
            self._loop.clock.expect(handle)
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

    def search(self, finder: Finder, leaves: list[Tensor], ran: list[nn.Module | None]) -> None:
        finder.search(Scene(Variables(frames.stack()), ran, leaves))
        self.needs_search, self._has_new = False, True
        # An optimizer of another test or cell, or of an earlier phase, may never step.
        handles = () if self._loop.log.has_bystanders else self._loop.roster.optimizers()
        for handle in (handle for handle in handles if not handle.steps):
            self._loop.clock.expect(handle)


def _is_weight(tensor: object) -> bool:
    return issubclass(type(tensor), nn.Parameter) or "_is_param" in C.attributes_of(tensor)
