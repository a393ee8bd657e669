"""Which models and optimizers a watch is about. A host gives its Session one of these."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._checks.outside import Outside
from gradwalk._core.fsdp import any_in_fsdp
from gradwalk._evidence import optimizers
from gradwalk._evidence.subjects import Subject, described, parameters_of
from gradwalk._evidence.variables import Variables
from gradwalk._frameworks import deepspeed
from gradwalk._log.log import Gap, Log
from gradwalk._log.records import Holding, Role
from gradwalk._torch.modules import is_module, outermost
from gradwalk._weights.roster import Roster
from gradwalk._weights.weight import Model


class Scene(NamedTuple):
    """Where to look. It holds what it found, so keep it only for a moment."""

    variables: Variables
    ran: Sequence[nn.Module | None]  # None for one that is gone
    leaves: Sequence[Tensor]  # of the loss


class Finder(Protocol):
    def begin(self, log: Log, roster: Roster) -> None: ...
    def owns_thread(self) -> bool:
        """Whether all training on the calling thread belongs to the loop."""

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

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool:
        if is_on_own_thread and self._given is None:
            return True
        own = optimizers.held_ids(*self._given or ())
        own.update(id(subject.held) for subject in parameters_of(self._module))
        return not own.isdisjoint(optimizers.held_ids(optimizer))

    def search(self, scene: Scene) -> None:
        roster, others = self._roster, _optimizers_in(scene)
        for optimizer in others if self._given is None else ():
            if not roster.holder_of(optimizer) and self.accepts(optimizer, False):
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

    def accepts(self, optimizer: Optimizer, is_on_own_thread: bool) -> bool:
        return True

    def search(self, scene: Scene) -> None:
        roster, names = self._roster, scene.variables.names
        for optimizer in _optimizers_in(scene):
            if not roster.holder_of(optimizer):
                roster.add_optimizer(optimizer)
        others = self._adopt_models(scene)
        for number, optimizer in enumerate(roster.holders().values()):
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
                self._log.gaps[Gap.LOST_MODEL] = ""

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

        def is_used(root: nn.Module) -> bool:
            has_leaf = any(id(subject.value) in leaves for subject in parts[id(root)])
            return has_leaf or not ran.isdisjoint(map(id, root.modules()))

        chosen = [
            root
            for root in roots
            if deepspeed.trained_by(root) or any(roster.is_held(s.held) for s in parts[id(root)])
        ]
        # With no optimizer, or one that holds only masters, what was used is all there is.
        if not (chosen or known) or (self._has_bystanders and not self._log.steps):
            used = list(filter(is_used, roots))
            chosen += used if set(map(id, used)).isdisjoint(map(id, chosen)) else ()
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
    """Wrappers, which have no groups of their own, are left out."""
    return [each for each in scene.variables.of_type(Optimizer) if optimizers.is_built(each)]


def _modules_in(scene: Scene, *more: nn.Module) -> list[nn.Module]:
    found = (*more, *scene.variables.of_type(nn.Module), *scene.ran)
    return list({id(module): module for module in found if is_module(module)}.values())


def _add_engine(roster: Roster, module: nn.Module, models: Iterable[Model]) -> None:
    optimizer, tensors = deepspeed.trained_by(module) or (None, [])
    own = {weight.model for weight in map(roster.weight_of, tensors) if weight}
    if optimizer and (trained := [model for model in models if model in own]):
        holder = roster.add_optimizer(optimizer)
        holder.behind_masters.update(trained)
        roster.hold(holder, map(id, tensors), Holding.FLAT_MASTER)


def _strangers(scene: Scene, roster: Roster) -> list[Tensor]:
    """The leaves of the loss that no known model or optimizer has."""
    unknown = (t for t in scene.leaves if not (roster.weight_of(t) or roster.is_held(t)))
    return [leaf for leaf in unknown if not any_in_fsdp([leaf])]
