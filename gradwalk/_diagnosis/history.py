"""The backward passes and optimizer steps of a training loop."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._arguments import Endpoint
from gradwalk._diagnosis import optimizers
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.record import Record
from gradwalk._diagnosis.subjects import Subject
from gradwalk._native import C


class History:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._steps: collections.Counter[int] = collections.Counter()
        self.unregistered: optimizers.Judged = []
        self.optimizers: list[Optimizer] = []
        self.passes = 0
        self.idle_steps = 0  # before the first pass
        self.fault = ""

    @property
    def records(self) -> list[Record]:
        return list(self._records.values())

    def enrol(self, parameters: Sequence[Subject], strays: Sequence[Subject]) -> None:
        """Names stay, but what stands for them may change from pass to pass, as under FSDP."""
        for subjects, are_strays in ((parameters, False), (strays, True)):
            for subject in subjects:
                fresh = Record(subject, are_strays, self.passes)
                self._records.setdefault(subject.name, fresh).subject = subject

    def add_pass(
        self,
        outputs: list[Endpoint],
        only: Sequence[object],
        recorder: C.Recorder | None,
        models: Sequence[nn.Module],
    ) -> None:
        """`only` is backward's `inputs=`."""
        self.passes += 1
        chosen = set(map(id, only))
        records = []
        for record in self.records:
            if chosen and id(record.subject.value) not in chosen:
                record.left_out = True
            else:
                records.append(record)
        diagnosis = Diagnosis(
            outputs, [record.subject for record in records], recorder, whole=True, models=models
        )
        for record, verdict in zip(records, diagnosis.verdicts(), strict=True):
            record.add(verdict)
        if self.passes == 1:
            self._find_unregistered(diagnosis, models)

    def _find_unregistered(self, diagnosis: Diagnosis, models: Sequence[nn.Module]) -> None:
        held = optimizers.held_ids(*self.optimizers)
        leaves = optimizers.other_leaves(diagnosis, (record.subject for record in self.records))
        leaves = [leaf for leaf in leaves if id(leaf) not in held]
        names: dict[int, str] = {}
        for model in models if leaves else ():
            names |= optimizers.attribute_names(model)
        # A leaf that is no attribute of the model belongs to another, such as a GAN's critic.
        own = [leaf for leaf in leaves if id(leaf) in names]
        self.unregistered = optimizers.unregistered_leaves(own, names, [])

    def _held_by(self, optimizer: Optimizer) -> list[tuple[Record, Tensor]]:
        held = {id(tensor): tensor for _, tensor in optimizers.held_by([optimizer])}
        return [(r, held[id(r.subject.held)]) for r in self.records if id(r.subject.held) in held]

    def look_at_grads(self, optimizer: Optimizer) -> None:
        """Before a step and after it: a closure fills .grad in between, and a hook may clear it."""
        pairs = self._held_by(optimizer)
        # Only torch's own optimizers are known to take their gradients from .grad.
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        for record, tensor in pairs:
            record.look_at_grad(tensor if is_torchs else None)
        any_values = any(record.had_values for record, _ in pairs)
        for record, _ in pairs:
            record.others_had_values |= any_values

    def add_step(self, optimizer: Optimizer) -> None:
        self.look_at_grads(optimizer)
        self._steps[id(optimizer)] += 1
        for record, tensor in self._held_by(optimizer):
            record.add_step(tensor, self.passes)

    def stepped(self) -> set[int]:
        """The ids of the tensors whose optimizer has taken a step."""
        return optimizers.held_ids(*(o for o in self.optimizers if self._steps[id(o)]))

    def steps(self) -> tuple[int, int]:
        """The fewest and the most steps of the optimizers that hold some of the parameters.

        Frozen ones count too: a GAN freezes each network during the other's turn.
        """
        stepped = self.stepped()
        by_parameter = {id(record.subject.held): record.steps for record in self.records}
        counts = []
        for optimizer in self.optimizers:
            taken, held = self._steps[id(optimizer)], optimizers.held_ids(optimizer)
            own = by_parameter.keys() & (held if taken else held - stepped)
            if own:  # one that is made anew for each round carries on where the last left off
                counts.append(max(taken, *(by_parameter[key] for key in own)))
        counts = counts or [max(self._steps.values(), default=0)]
        return min(counts), max(counts)

    def forget_tensors(self) -> None:
        self._records, self.unregistered, self.optimizers = {}, [], []
