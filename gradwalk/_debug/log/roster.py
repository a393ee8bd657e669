"""All the weights, models and optimizers that a watch knows of. It keeps their records in a log.

Each question costs time in proportion to what it is about, however many other models there are.
"""

import collections
import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.subjects import Identity, Subject, parameters_of
from gradwalk._debug.log.log import Holding, Log, ModelRecord, Role, WeightLog, WeightRecord
from gradwalk._debug.log.weight import (
    Bound,
    Model,
    OptimizerHandle,
    Weight,
    grad_of,
    masters_by_size,
    masters_by_values,
    memory_of,
)
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

_HALVES = (torch.float16, torch.bfloat16)
#: A loop may make weights for every sample. Past this many, healthy ones that are gone are dropped.
_MOST_LOGGED = 100_000


class Roster:
    """Maps live tensors, modules and optimizers to their handles, without keeping them alive."""

    def __init__(self, log: Log, observer: C.Observer | None = None) -> None:
        self._observer = observer
        self._observed: dict[Weight, None] = {}
        self._log, self._numbers = log, itertools.count(1)
        self._models: dict[int, Model] = {}  # by the object's id, as are the next two
        self._handles: dict[int, OptimizerHandle] = {}
        self.weights_by_id: dict[int, Weight] = {}  # under each of its tensors, and its master
        self._held: dict[int, tuple[OptimizerHandle, Holding]] = {}  # by the tensor's id
        self._labels = collections.Counter[str]()
        #: While this is set, a Parameter that has replaced another, as by a move to the CPU, is
        #: ignored, since no pass will use it.
        self.is_after_training = False

    # Models and optimizers.

    def models(self) -> dict[Model, nn.Module]:
        """Return the models that are still alive, and forget the others."""
        alive = {
            model: module for model in self._models.values() if (module := model.get()) is not None
        }
        if len(alive) < len(self._models):
            self._forget({*self._models.values()} - alive.keys())
        return alive

    def optimizers(self) -> dict[OptimizerHandle, Optimizer]:
        """Return the optimizers that are still alive, and forget the others."""
        alive = {
            handle: optimizer
            for handle in self._handles.values()
            if (optimizer := handle.get()) is not None
        }
        self._handles = {id(optimizer): handle for handle, optimizer in alive.items()}
        return alive

    def handle_of(self, optimizer: Optimizer) -> OptimizerHandle | None:
        """Return the optimizer's handle, or None if it is not in the roster."""
        handle = self._handles.get(id(optimizer))
        return handle if handle and handle.get() is optimizer else None

    def add_model(self, module: nn.Module, label: str) -> Model:
        """Add a model and its parameters. A label that is already taken gets a number."""
        self.models()  # forget dead models first, since this one may have reused an id
        model = self._models[id(module)] = Model(next(self._numbers), weakref.ref(module))
        self._labels[label] += 1
        count = self._labels[label]
        self._log.models[model.number] = ModelRecord(f"{label}{count}" if count > 1 else label)
        self.bind(model)
        return model

    def add_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        """Add an optimizer, and return its handle. Call this again when it has new parameters."""
        handle = self.handle_of(optimizer)
        if handle is None:
            handle = OptimizerHandle(next(self._numbers), weakref.ref(optimizer))
        self._handles[id(optimizer)] = handle
        if not handle.behind_masters:
            self.hold(handle, map(id, optimizers.held_by(optimizer)), Holding.ITSELF)
        return handle

    def hold(self, handle: OptimizerHandle, tensor_ids: Iterable[int], holding: Holding) -> None:
        """Record that an optimizer holds the tensors with these ids, and in what way."""
        for key in tensor_ids:
            self._held[key] = handle, holding
            weight = self.weights_by_id.get(key)
            if weight and weight.role is Role.LOOSE and self._is_alive(weight):
                weight.optimizer_handle = handle

    def is_held(self, tensor: object) -> bool:
        """Return whether an optimizer that is still alive holds this tensor, or its master."""
        handle, _ = self._held.get(id(tensor), (None, None))
        return handle is not None and handle.get() is not None

    def _forget(self, dead: set[Model]) -> None:
        """Drop dead models. A weight that a living optimizer still holds stays, as a loose one."""
        self._models = {key: model for key, model in self._models.items() if model not in dead}
        is_full = len(self._log.weights) > _MOST_LOGGED
        for weight in (weight for model in dead for weight in model.weights.values()):
            is_stepped = (
                weight.holding is Holding.ITSELF
                and weight.optimizer_handle
                and weight.optimizer_handle.get()
            )
            if is_stepped and weight.timeline and not weight.timeline.is_gone():
                weight.role = Role.LOOSE  # its optimizer has outlived its model
            elif is_full and self._log.weights[weight.number].was_reached:
                del self._log.weights[weight.number]
        self.weights_by_id = {
            key: w for key, w in self.weights_by_id.items() if w.owner not in dead
        }

    # Weights.

    def weight_of(self, tensor: object) -> Weight | None:
        """Return the weight that this tensor stands for, or None if it is unknown."""
        weight = self.weights_by_id.get(id(tensor))
        return weight if weight and self._is_alive(weight) else None

    def _is_alive(self, weight: Weight) -> bool:
        """Return whether the weight's model or optimizer still exists.

        If not, Python may have reused the id of the weight's tensor.
        """
        return weight.owner is not None and weight.owner.get() is not None

    def next_step(self, weights: Iterable[Weight | None]) -> int:
        """Return the number of the step that these weights are waiting for."""
        handles = (
            weight.optimizer_handle for weight in weights if weight and weight.optimizer_handle
        )
        return 1 + min((handle.steps for handle in handles), default=self._log.steps)

    def bind(self, model: Model) -> Bound:
        """Return the model's weights, each with its tensors as they are now.

        This also brings their records up to date, since a model may change at any time.
        """
        module = model.get()
        if module is None:
            return {}
        bound = {}
        for subject in parameters_of(module):
            other = self.weight_of(subject.held)
            if other and other.role is Role.PARAMETER and other.model is not model:
                continue  # two models share it
            weight = model.weights.get(subject.name)
            if self.is_after_training and weight and weight.tensor_id != id(subject.held):
                continue
            if weight is None:
                # A weight that was known without its model is kept, since a pass may be under way.
                if other and other.role is not Role.PARAMETER:
                    weight = other
                else:
                    weight = Weight(next(self._numbers), Role.PARAMETER)
                weight.role, weight.model = Role.PARAMETER, model
                model.weights[subject.name] = weight
            if other and other.role is not Role.PARAMETER:
                self._log.weights.pop(other.number, None)
            self._update(weight, subject)
            bound[weight] = subject
        return bound

    def add_bare(self, subject: Subject, role: Role, model: Model | None = None) -> Weight:
        """Add a weight for a tensor that is not a parameter of a model."""
        weight = Weight(next(self._numbers), role, model)
        self._update(weight, subject)
        return weight

    def _update(self, weight: Weight, subject: Subject) -> None:
        """Bring a weight's optimizer, ids, record and timeline up to date with its tensors."""
        held = subject.held
        if self.is_held(held):
            weight.optimizer_handle, weight.holding = self._held[id(held)]
            if weight.holding is Holding.ITSELF and subject.value is not held:
                weight.holding = Holding.SHARE
        elif weight.tensor_id != id(held):  # else an optimizer that is gone has stepped it
            weight.optimizer_handle, weight.holding = None, Holding.NOT
        if weight.tensor_id != id(held) and self.weights_by_id.get(weight.tensor_id) is weight:
            del self.weights_by_id[weight.tensor_id]
        weight.tensor_id = id(held)
        self.weights_by_id[id(held)] = weight
        if getattr(subject.value, "is_leaf", False):
            self.weights_by_id[id(subject.value)] = weight
        record = WeightRecord(
            subject.identity,
            weight.role,
            weight.model.number if weight.model else None,
            weight.optimizer_handle.number if weight.optimizer_handle else None,
            weight.holding,
            requires_grad(subject.value),
            getattr(held, "dtype", None) in _HALVES,
        )
        self._log.weights.setdefault(weight.number, WeightLog(record)).record = record
        if self._observer and isinstance(held, Tensor):
            weight.timeline, self._observed[weight] = self._observer.timeline_of(held), None

    def note_masters(
        self,
        handle: OptimizerHandle,
        optimizer: Optimizer,
        bound: Bound,
        tensors: Mapping[Weight, Tensor],
    ) -> None:
        """Find the timelines of the masters that a step is about to apply."""
        assert self._observer is not None
        flat, handle.copied = next(optimizers.held_by(optimizer), None), []
        for weight, subject in bound.items():
            master = tensors.get(weight, flat)
            if master is not None and master is not subject.held:
                weight.master_timeline = self._observer.timeline_of(master)
                handle.copied.append(self._observer.timeline_of(memory_of(subject)))

    def unheld(self) -> list[Weight]:
        """Return the observed weights that no optimizer holds."""
        return [weight for weight in self._observed if not weight.optimizer_handle]

    def observed(self) -> list[Weight]:
        """Return the weights that have a timeline, and whose log may still change."""
        return [weight for weight in self._observed if weight.number in self._log.weights]

    def forget_gone(self) -> None:
        """Stop observing the weights whose tensors no longer exist."""
        self._observed = {
            w: None for w in self._observed if w.timeline and not w.timeline.is_gone()
        }

    def copy_timelines(self) -> None:
        """Put what has been observed of each weight into the log."""
        for weight in self.observed():
            own, timeline = self._log.weights[weight.number], weight.timeline
            assert timeline is not None
            stepped = weight.master_timeline or timeline
            own.streaks, own.first_step = weight.streaks(), timeline.first_step
            own.steps, own.ticks = stepped.steps, stepped.ticks
            if weight.optimizer_handle and own.steps:
                is_current = weight.optimizer_handle.steps >= own.steps
                if is_current:
                    own.stepped_after = weight.optimizer_handle.stepped_after
                else:
                    own.stepped_after = self._log.stepped_after

    def everything(self) -> Bound:
        """Bind and return the weights of all living models and optimizers."""
        bound: Bound = {}
        for model in self.models():
            bound |= self.bind(model)
        for optimizer in self.optimizers().values():
            bound |= self._bare(optimizers.held_by(optimizer))
        return bound

    def binding(self, weights: Collection[Weight]) -> Bound:
        """Bind and return those of `weights` that still exist."""
        owners = {weight.owner for weight in weights}
        bound: Bound = {}
        for owner in filter(None, owners):
            if isinstance(owner, Model):
                bound |= self.bind(owner)
            elif (optimizer := owner.get()) is not None:
                bound |= self._bare(optimizers.held_by(optimizer))
        return {weight: subject for weight, subject in bound.items() if weight in weights}

    def owning(self, leaves: Iterable[Tensor]) -> Bound:
        """Bind and return the weights of these leaves, with all other weights of their models."""
        leaves = list(leaves)
        weights = filter(None, map(self.weight_of, leaves))
        models = dict.fromkeys(w.model for w in weights if w.model and w.role is Role.PARAMETER)
        bound: Bound = {}
        for model in models:
            bound |= self.bind(model)
        return bound | self._bare(leaves)

    def _bare(self, tensors: Iterable[Tensor]) -> Bound:
        """Bind those of the tensors that are known weights, but not parameters of a model."""
        pairs = ((self.weight_of(tensor), tensor) for tensor in tensors)
        return {w: self._subject(w, t) for w, t in pairs if w and w.role is not Role.PARAMETER}

    def _subject(self, weight: Weight, tensor: Tensor) -> Subject:
        """Return a Subject for `tensor`, with the names that the log has for the weight."""
        identity: Identity = self._log.weights[weight.number].record.identity
        return Subject(**vars(identity), value=tensor, held=tensor)

    def stepped_by(
        self, handle: OptimizerHandle, optimizer: Optimizer
    ) -> tuple[Bound, dict[Weight, Tensor]]:
        """Return the optimizer's weights, and the tensor that it holds for each.

        A weight that is stepped through a flat master has no tensor in the second result.
        """
        bound, tensors, models = Bound(), {}, set(handle.behind_masters)
        own = [] if models else list(optimizers.held_by(optimizer))
        for tensor in own:
            if (weight := self.weight_of(tensor)) is None:
                continue
            tensors[weight] = tensor
            if weight.holding is not Holding.MASTER:
                self._held[id(tensor)] = handle, Holding.ITSELF
            if weight.model is None or weight.role is not Role.PARAMETER:
                self._update(weight, bound.setdefault(weight, self._subject(weight, tensor)))
            elif weight.holding is Holding.ITSELF and weight.optimizer_handle is handle:
                bound[weight] = self._subject(weight, tensor)
            else:
                models.add(weight.model)
        by_id = {id(tensor): tensor for tensor in own}
        for model in models:
            for weight, subject in self.bind(model).items():
                if weight.optimizer_handle is handle:
                    bound[weight] = subject
                    if id(subject.held) in by_id:  # under FSDP1, many share one
                        tensors[weight] = by_id[id(subject.held)]
        return bound, tensors

    def add_loose(self, optimizer: Optimizer, label: str, names: Mapping[int, str]) -> None:
        """Add the trainable tensors that the optimizer holds, and that are not weights yet.

        `names` has their names by id. One without a name goes by its place in `param_groups`.
        """
        handle = self.handle_of(optimizer)
        if not handle or handle.behind_masters:
            return
        for group_nr, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(group["params"]):
                if tensor.requires_grad and not self.weight_of(tensor):
                    name = names.get(id(tensor), f"{label}.param_groups.{group_nr}.params.{index}")
                    self.add_bare(Subject.of(name, tensor), Role.LOOSE)

    def match_masters(self, handle: OptimizerHandle, optimizer: Optimizer) -> None:
        """Find the weights that the optimizer steps through master copies.

        A tensor that no loss has reached, and that has the values of a weight, is its master. If no
        values match, flat masters are matched by their size.
        """
        copies = [t for t in optimizers.held_by(optimizer) if self._may_be_master(t)]
        # A Parameter that the model has replaced with an equal one is no master. It can be told
        # from one because the program copies no gradient into it.
        is_fed = any(not isinstance(t, nn.Parameter) or grad_of(t) is not None for t in copies)
        if handle.behind_masters or not is_fed:
            return
        unheld = {
            weight: subject
            for weight, subject in self.everything().items()
            if not weight.optimizer_handle and requires_grad(subject.value)
        }
        pairs = masters_by_values(copies, unheld)
        flat = [] if pairs else masters_by_size(copies, unheld, self._log.ranks)
        self.hold(handle, (weight.tensor_id for weight in pairs.values()), Holding.MASTER)
        self.hold(handle, (weight.tensor_id for weight in flat), Holding.FLAT_MASTER)
        handle.behind_masters.update(weight.model for weight in flat if weight.model)
        master_ids = [id(copy) for copy in copies] if flat else list(pairs)
        for key in master_ids:
            if loose := self.weights_by_id.pop(key, None):
                self._log.weights.pop(loose.number, None)
        self.weights_by_id |= pairs
        self.everything()

    def _may_be_master(self, tensor: Tensor) -> bool:
        """Return whether the tensor is unknown, or is a loose weight that no pass has reached."""
        weight = self.weight_of(tensor)
        if weight is None:
            return True
        return weight.role is Role.LOOSE and not self._log.weights[weight.number].was_reached
