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
    """The places where a finder searches. It holds tensors and modules, so keep it only briefly."""

    variables: Variables
    ran: Sequence[nn.Module | None]  # None for one that is gone
    leaves: Sequence[Tensor]  # of the loss


class Finder(Protocol):
    """Decides which models, optimizers and threads belong to the loop that is watched."""

    def begin(self, log: Log, roster: Roster) -> None:
        """Take the log and the roster to write to, and add what is known from the start."""

    def owns_thread(self) -> bool:
        """Return whether all training on the calling thread belongs to the loop."""

    def accepts_all(self, is_on_own_thread: bool) -> bool:
        """Return whether every optimizer belongs to the loop, whatever it holds."""

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool:
        """Return whether this optimizer belongs to the loop."""

    def search(self, scene: Scene) -> None:
        """Add the loop's models, optimizers and other weights in `scene` to the roster.

        It is called before a pass that has something which the roster does not know.
        """


class Given:
    """The finder of `watch` and `audit`, which are given a model.

    Without `given` optimizers, it finds those that hold the model's parameters.
    """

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
        """Accept an optimizer that shares a tensor with the model or with a given optimizer."""
        if self.accepts_all(is_on_own_thread):
            return True
        own = optimizers.held_ids(*self._given or ())
        own.update(id(subject.held) for subject in parameters_of(self._module))
        return not own.isdisjoint(optimizers.held_ids(optimizer))

    def search(self, scene: Scene) -> None:
        """Add the model's optimizers, and the trainable tensors that are not its parameters."""
        roster, others = self._roster, _optimizers_in(scene)
        if self._given is None:
            for optimizer in others:
                if not roster.handle_of(optimizer) and self.accepts(optimizer, False):
                    roster.add_optimizer(optimizer)
        for module in _modules_in(scene, self._module):
            _add_engine(roster, module, [self._model])
        roster.bind(self._model)
        names = optimizers.attribute_names(self._module)
        for number, optimizer in enumerate(self._given or ()):
            roster.add_loose(optimizer, f"optimizer{number or ''}", names)
        held = optimizers.held_ids(*others)
        for leaf in _unknown_leaves(scene, roster):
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
    """The finder for code that was not written for gradwalk.

    It takes the models whose weights the program's optimizers hold. A test or a notebook cell
    `has_bystanders`: the models of other tests and cells are within its reach.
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
        """Add every optimizer in reach, the models that are trained, and any other weights."""
        roster, names = self._roster, scene.variables.names
        for optimizer in _optimizers_in(scene):
            if not roster.handle_of(optimizer):
                roster.add_optimizer(optimizer)
        others = self._adopt_models(scene)
        for number, optimizer in enumerate(roster.optimizers().values()):
            roster.add_loose(optimizer, f"optimizer{number or ''}", names)
        unknown_leaves = _unknown_leaves(scene, roster)
        models = roster.models() if unknown_leaves else {}
        for model, module in models.items():
            attributes = optimizers.attribute_names(module)
            for leaf in unknown_leaves:
                if id(leaf) in attributes:
                    name = attributes[id(leaf)]
                    roster.add_bare(Subject.of(name, leaf), Role.UNREGISTERED, model)
        for leaf in _unknown_leaves(scene, roster):
            if id(leaf) in others:
                self._log.see(1, Outside(others[id(leaf)], is_model=True))
            elif self._has_bystanders and isinstance(leaf, nn.Parameter) and None in scene.ran:
                self._log.gaps[WatchGap.LOST_MODEL] = ""

    def _adopt_models(self, scene: Scene) -> dict[int, str]:
        """Add the outermost modules that are being trained to the roster.

        Return the labels of all the new modules, adopted or not, by the ids of their parameters.
        """
        roster, known = self._roster, self._roster.models()
        own = set(map(id, known.values()))
        found = _modules_in(scene)
        parameters: dict[int, list[Subject]] = {}
        roots = outermost([module for module in found if id(module) not in own])
        for root in roots:
            with contextlib.suppress(Exception):  # it may override the way to its parameters
                parameters[id(root)] = parameters_of(root)
        roots = [root for root in roots if id(root) in parameters]
        roots.sort(key=lambda root: -len(parameters[id(root)]))
        ran, leaves = set(map(id, scene.ran)), set(map(id, scene.leaves))

        def has_leaf(root: nn.Module) -> bool:
            return any(id(subject.value) in leaves for subject in parameters[id(root)])

        def is_used(root: nn.Module) -> bool:
            return has_leaf(root) or not ran.isdisjoint(map(id, root.modules()))

        chosen = [
            root
            for root in roots
            if placement.trained_by(root)
            or any(roster.is_held(s.held) for s in parameters[id(root)])
        ]
        # With no optimizer, or one that holds only masters, what was used is all there is.
        trains_tensors = any(
            map(roster.is_held, scene.leaves)
        )  # such as an image, in style transfer
        is_all_there_is = not (chosen or known or trains_tensors)
        is_early_among_bystanders = self._has_bystanders and not self._log.steps
        if is_all_there_is or (is_early_among_bystanders and (chosen or not trains_tensors)):
            used = list(filter(is_used, roots))
            if set(map(id, used)).isdisjoint(map(id, chosen)):
                chosen += used
        elif not (roster.optimizers() or self._log.steps):
            chosen += filter(has_leaf, roots)
        others: dict[int, str] = {}
        for root in (*chosen, *roots):
            label = scene.variables.names.get(id(root)) or type(root).__name__
            new = [s for s in parameters[id(root)] if not self._is_parameter(s.held)]
            if new and any(root is each for each in chosen):
                roster.add_model(root, label)
            others |= dict.fromkeys((id(subject.value) for subject in new), label)
        for module in found:
            _add_engine(roster, module, roster.models())
        return others

    def _is_parameter(self, tensor: object) -> bool:
        """Return whether the roster already has this tensor as a parameter of a model."""
        weight = self._roster.weight_of(tensor)
        return weight is not None and weight.role is Role.PARAMETER


def _optimizers_in(scene: Scene) -> list[Optimizer]:
    """Return the optimizers in reach. A wrapper, such as Accelerate's, stands for what it wraps."""
    found = scene.variables.of_type(Optimizer)
    wrapped = [inner for each in found for inner in vars(each).values()]
    unique = {id(each): each for each in (*found, *wrapped) if issubclass(type(each), Optimizer)}
    return [each for each in unique.values() if optimizers.is_built(each)]


def _modules_in(scene: Scene, *more: nn.Module) -> list[nn.Module]:
    """Return `more`, the modules in the program's variables and those that ran, each once."""
    found = (*more, *scene.variables.of_type(nn.Module), *scene.ran)
    return list({id(module): module for module in found if is_module(module)}.values())


def _add_engine(roster: Roster, module: nn.Module, models: Iterable[Model]) -> None:
    """Add the inner optimizer of a module, if the module is a DeepSpeed engine.

    That optimizer holds flat master copies. It is added only if it trains one of `models`.
    """
    engine = placement.trained_by(module)
    if not engine:
        return
    optimizer, tensors = engine
    owners = {weight.model for weight in map(roster.weight_of, tensors) if weight}
    trained = [model for model in models if model in owners]
    if optimizer and trained:
        handle = roster.add_optimizer(optimizer)
        handle.behind_masters.update(trained)
        roster.hold(handle, map(id, tensors), Holding.FLAT_MASTER)


def _unknown_leaves(scene: Scene, roster: Roster) -> list[Tensor]:
    """Return the leaves of the loss that no known model or optimizer has, except FSDP's."""
    unknown = (t for t in scene.leaves if not (roster.weight_of(t) or roster.is_held(t)))
    return [leaf for leaf in unknown if not any_in_fsdp([leaf])]


#: Past this many, the parameters that searches have passed over are forgotten.
_MOST_PASSED_OVER = 100_000


class Discovery:
    """Notices when a pass brings something that the roster does not know, and searches for it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.needs_search = True
        #: The parameters that a search has not taken up: the id, and whether a pass reached it.
        self._passed_over: set[tuple[int, bool]] = set()
        #: A recorder, and how many of the modules that it has seen run are already known.
        self._modules: tuple[C.Recorder | None, int] = None, 0
        self._newest = -1  # the number of the last weight that `take_new_weights` has given
        self._has_new = False

    def on_new_trace(self) -> None:
        """Forget the old trace's recorder."""
        self._modules = None, 0

    def weights_of(self, finder: Finder, graph: C.GraphQuery, recorder: C.Recorder) -> Bound:
        """Return the weights of each model that the pass reaches, after any search that is due.

        Where a reentrant checkpoint or FSDP1 hides part of the graph, return all weights.
        """
        loop, roster, leaves = self._loop, self._loop.roster, graph.leaves()
        known = self._modules[1] if self._modules[0] is recorder else 0
        ran = [reference() for reference in recorder.modules(known)]
        self._modules = recorder, known + len(ran)
        own = [p for module in ran if module is not None for p in module._parameters.values()]
        # Each comes with whether it is a leaf of the graph.
        parameters = [*((t, True) for t in leaves), *((t, False) for t in own)]
        if self.needs_search or self._unknown(parameters):
            roster.everything()  # a model may have been given new ones
            if self.needs_search or self._unknown(parameters):
                self.search(finder, leaves, [reference() for reference in recorder.modules()])
            if len(self._passed_over) > _MOST_PASSED_OVER:
                self._passed_over.clear()
            self._passed_over |= self._unknown(parameters)
        for model in {w.model for w in map(roster.weight_of, own) if w and w.model}:
            loop.log.note_run(model.number)
        is_hidden = graph.has_checkpoint() or any(map(is_flat_parameter, leaves))
        bound = roster.everything() if is_hidden else {}
        bound |= roster.owning(leaves)
        for handle in {weight.optimizer_handle for weight in bound if weight.optimizer_handle}:
            self._loop.clock.expect(handle)
        return bound

    def take_new_weights(self) -> Bound:
        """Return the weights that searches have found since the last call."""
        if not self._has_new:
            return {}
        new = {w: s for w, s in self._loop.roster.everything().items() if w.number > self._newest}
        self._newest, self._has_new = max((w.number for w in new), default=self._newest), False
        return new

    def _unknown(self, tensors: Sequence[tuple[object, bool]]) -> set[tuple[int, bool]]:
        """Return the keys of the parameters that no search has taken up or passed over."""
        roster = self._loop.roster
        new = {
            (id(t), is_fed) for t, is_fed in tensors if _is_weight(t) and not roster.weight_of(t)
        }
        return new - self._passed_over

    def search(self, finder: Finder, leaves: list[Tensor], ran: list[nn.Module | None]) -> None:
        """Have the finder search the stack, and make the look wait for optimizers yet to step."""
        finder.search(Scene(Variables(frames.stack()), ran, leaves))
        self.needs_search, self._has_new = False, True
        # An optimizer of another test or cell, or of an earlier phase, may never step.
        if self._loop.log.has_bystanders:
            return
        for handle in self._loop.roster.optimizers():
            if not handle.steps:
                self._loop.clock.expect(handle)


def _is_weight(tensor: object) -> bool:
    """Return whether this is a Parameter, or a tensor subclass that torch has marked as one."""
    return issubclass(type(tensor), nn.Parameter) or "_is_param" in C.attributes_of(tensor)
