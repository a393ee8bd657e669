"""Keep the history of the loss and of each module's gradient norm. This check finds no fault.

The native observer does the work at each step; see csrc/observe/history.h. This module tells it
which weights make up each module, and combines the histories of several ranks.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray
from torch.amp.grad_scaler import GradScaler

from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, LogEntries, Loop, OptimizerStep
from gradwalk._debug.evidence import placement
from gradwalk._debug.log.log import Holding, Log, Role
from gradwalk._debug.log.weight import Bound, Model, Weight
from gradwalk._debug.report.history import History, rounded
from gradwalk._debug.torch_ import patches


@dataclasses.dataclass
class RankHistory:
    """One rank's history, with what is needed to combine it with those of other ranks."""

    steps: list[int]
    loss: list[float]
    #: The names of the modules, after "" for the whole gradient.
    names: list[str]
    #: One row of float32 norms for each name. As lists, those of a thousand ranks would take many
    #: gigabytes.
    packed_norms: bytes
    #: For each module whose gradient is split over the ranks, how many ranks have this part of it.
    #: The key "" is there for flat masters, which have no modules.
    copies_of_shards: dict[str, int]

    @property
    def norms(self) -> NDArray[np.float32]:
        """The norms, with a row for each name and a column for each point."""
        return np.frombuffer(self.packed_norms, np.float32).reshape(len(self.names), -1)


class NormHistory(Check):
    """Groups the weights by module for the observer, and copies its history into the log."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._numbers: dict[tuple[Model | None, str], int] = {}  # by the model and the module
        self._names: dict[int, str] = {}
        self._timelines: dict[Weight, object] = {}  # as last given to the observer
        self._copies: dict[int, int] = {}  # by the number of each module that is split
        self._has_flat_masters = False

    def begin(self, hooks: Hooks) -> None:
        hooks.listen(patches.after_scaling, self._note_scaler)

    def _note_scaler(self, scaler: GradScaler) -> None:
        """Tell the observer that the loss is scaled.

        It must know before the very first pass that it is to divide by a scale.
        """
        if self.loop.observer and scaler.is_enabled():
            self.loop.observer.is_scaled = True

    def before_pass(self, running: BackwardPass) -> None:
        self._name_modules(running.bound)

    def before_step(self, step: OptimizerStep) -> LogEntries:
        self._has_flat_masters |= bool(step.optimizer_handle.behind_masters)
        self._name_modules(step.bound)
        return ()

    def _name_modules(self, bound: Bound) -> None:
        """Give the observer each module's name and timelines, if any timeline in `bound` is new."""
        observer, log = self.loop.observer, self.loop.log
        if observer is None or all(self._timelines.get(w) is w.timeline for w in bound):
            return
        bound = self.loop.roster.everything()
        self._timelines = {weight: weight.timeline for weight in bound}
        has_several = len({weight.model for weight in bound if weight.model}) > 1
        for (model, module), weights in _by_module(bound).items():
            number = self._numbers.setdefault((model, module), len(self._numbers))
            parts = [log.models[model.number].label] if model and has_several else []
            name = ".".join(filter(None, [*parts, module]))
            self._names[number] = name or type(model.get() if model else None).__name__
            # MLflow refuses other characters in a key.
            key = "gradient_norm/" + re.sub(r"[^\w. -]", "_", self._names[number])
            timelines = {id(w.timeline): w.timeline for w in weights if w.timeline}
            observer.history.set_module(number, key, list(timelines.values()))
            if copies := _copies_of_shard(weights, bound, log.ranks):
                self._copies[number] = copies

    def copy_to_log(self) -> None:
        """Copy the observer's history into the log, with the modules' names for their numbers."""
        assert self.loop.observer is not None
        steps, loss, total, by_number = self.loop.observer.history.points()
        if not steps:
            return
        norms = {
            self._names[number]: points
            for number, points in by_number.items()
            if not all(map(math.isnan, points))
        }
        copies = {self._names[number]: count for number, count in self._copies.items()}
        if self._has_flat_masters:
            copies[""] = 1
        packed = np.array([total, *norms.values()], np.float32).tobytes()
        self.loop.log.of_rank[__name__] = RankHistory(steps, loss, ["", *norms], packed, copies)


def _by_module(bound: Bound) -> dict[tuple[Model | None, str], list[Weight]]:
    """Group the weights by their model and the name of their module.

    Under FSDP1 one flat tensor holds many modules' weights. It is listed once, under the innermost
    module that contains them all.
    """
    sharers = collections.defaultdict[int, list[Weight]](list)
    for weight in bound:
        sharers[id(weight.timeline)].append(weight)
    found = collections.defaultdict[tuple[Model | None, str], list[Weight]](list)
    for weights in sharers.values():
        first = weights[0]
        if first.role is not Role.PARAMETER:
            names = [bound[first].name] if first.optimizer_handle else []
        elif len(weights) == 1:
            names = [name.rpartition(".")[0] for name in (bound[first].name, *bound[first].aliases)]
        else:
            paths = [bound[weight].name.split(".")[:-1] for weight in weights]
            columns = zip(*paths, strict=False)
            shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)
            names = [".".join(parts[0] for parts in shared)]
        for name in names:
            found[first.model, name].append(first)
    return found


def _copies_of_shard(weights: Iterable[Weight], bound: Bound, ranks: int) -> int:
    """Return how many ranks have this rank's shard of the weights' gradient, or 0 if unsharded."""
    for weight in weights:
        held = bound[weight].held
        if placement.is_dtensor(held):
            copies = len(placement.replicas_of(held))
            if copies < held.device_mesh.size():  # type: ignore[union-attr]
                return copies * ranks // held.device_mesh.size()  # type: ignore[union-attr, no-any-return]
        elif weight.holding is Holding.SHARE and ranks > 1:
            return 1
    return 0


def history_of(logs: Mapping[int, Log]) -> History | None:
    """Return the history of the whole model from the logs of its ranks, or None if none has one."""
    ranks: list[RankHistory] = [
        log.of_rank[__name__] for log in logs.values() if __name__ in log.of_rank
    ]
    if not ranks:
        return None
    # While a run goes on, its ranks have reported at different steps.
    steps = min((rank.steps for rank in ranks), key=lambda own: own[-1])
    ranks = [rank for rank in ranks if rank.steps[0] == steps[0]]
    steps = steps[: min(len(rank.steps) for rank in ranks)]
    stages = len({log.stage for log in logs.values()})
    norms = _whole_norms(ranks, len(steps), stages)
    total = norms.pop("")
    is_split = stages > 1 or any(name for rank in ranks for name in rank.copies_of_shards)
    if is_split and len(ranks) > 1 and norms:
        total = rounded(math.hypot(*own) for own in zip(*norms.values(), strict=True))
    loss = [_mean(rank.loss[point] for rank in ranks) for point in range(len(steps))]
    return History(steps, rounded(loss), total, norms)


def _whole_norms(ranks: list[RankHistory], points: int, stages: int) -> dict[str, list[float]]:
    """Combine the first points of the ranks' norms, by name.

    The shards of a gradient add up in squares. Where each rank has all of it, the largest counts.
    """
    names = dict.fromkeys(itertools.chain.from_iterable(rank.names for rank in ranks))
    row_of = {name: row for row, name in enumerate(names)}
    sharded = set[str]()
    if len(ranks) > 1:  # a rank alone gives the norms of its own shards
        sharded.update(*(rank.copies_of_shards for rank in ranks))
    largest, joined = np.full((len(names), points), np.nan), np.zeros((len(names), points))
    for rank in ranks:
        rows = [row_of[name] for name in rank.names]
        norms = rank.norms[:, :points].astype(np.float64)
        largest[rows] = np.fmax(largest[rows], norms)
        if sharded:
            # A shard counts once, however many ranks of its stage have it.
            copies = np.array([rank.copies_of_shards.get(name, 0) for name in rank.names])
            shares = norms * np.sqrt(stages / np.maximum(stages, copies))[:, None]
            joined[rows] = np.hypot(joined[rows], shares)
    return {
        name: rounded((joined if name in sharded else largest)[row].tolist())
        for name, row in row_of.items()
    }


def _mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN."""
    return statistics.fmean([value for value in values if not math.isnan(value)] or [math.nan])
