"""The backward passes and optimizer steps of a training loop, and the report on them."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._arguments import Endpoint, requires_grad
from gradwalk._diagnosis import optimizers
from gradwalk._diagnosis.causes import idle, reached
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.findings import Ignore, parameter_finding
from gradwalk._diagnosis.record import Record
from gradwalk._diagnosis.subjects import Subject
from gradwalk._diagnosis.verdict import REACHED, Verdict
from gradwalk._native import C
from gradwalk._report.content import Content
from gradwalk._report.finding import Cause
from gradwalk._report.names import counted


class History:
    def __init__(self, ignore: Ignore, judges_unheld: bool) -> None:
        self._ignore, self._judges_unheld = ignore, judges_unheld
        self._records: dict[str, Record] = {}
        self._steps: collections.Counter[int] = collections.Counter()
        self._unregistered: optimizers.Judged = []
        self.optimizers: list[Optimizer] = []
        self.passes = 0
        self.idle_steps = 0  # before the first pass
        self.fault = ""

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
        for record in self._records.values():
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
            self._find_unregistered(diagnosis.graph.leaves(), models)

    def _find_unregistered(self, leaves: list[Tensor], models: Sequence[nn.Module]) -> None:
        subjects = [record.subject for record in self._records.values()]
        known = {id(tensor) for subject in subjects for tensor in (subject.value, subject.held)}
        known |= optimizers.held_ids(*self.optimizers)
        leaves = [leaf for leaf in leaves if id(leaf) not in known]
        names: dict[int, str] = {}
        for model in models if leaves else ():
            names |= optimizers.attribute_names(model)
        # A leaf that is no attribute of the model belongs to another, such as a GAN's critic.
        own = [leaf for leaf in leaves if id(leaf) in names]
        self._unregistered = optimizers.unregistered_leaves(own, names, [])

    def look_at_grads(self, optimizer: Optimizer) -> None:
        """Before a step and after it: a closure fills .grad in between, and a hook may clear it."""
        # Only torch's own optimizers are known to take their gradients from .grad.
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        filled = {
            id(tensor)
            for _, tensor in optimizers.held_by([optimizer])
            if not is_torchs or tensor.grad is not None
        }
        for record in self._records.values():
            record.had_grad |= id(record.subject.held) in filled

    def add_step(self, optimizer: Optimizer) -> None:
        self.look_at_grads(optimizer)
        self._steps[id(optimizer)] += 1
        held = {id(tensor): tensor for _, tensor in optimizers.held_by([optimizer])}
        for record in self._records.values():
            if (tensor := held.get(id(record.subject.held))) is not None:
                record.add_step(tensor, self.passes)

    def steps(self) -> tuple[int, int]:
        """The fewest and the most steps taken by the optimizers that the records wait for."""
        stepped = optimizers.held_ids(*(o for o in self.optimizers if self._steps[id(o)]))
        subjects = (record.subject for record in self._records.values())
        trainable = {id(subject.held) for subject in subjects if requires_grad(subject.value)}
        counts = []
        for optimizer in self.optimizers:
            taken, held = self._steps[id(optimizer)], trainable & optimizers.held_ids(optimizer)
            if held if taken else held - stepped:
                counts.append(taken)
        counts = counts or [max(self._steps.values(), default=0)]
        return min(counts), max(counts)

    def content(self) -> Content:
        held, steps, records = (
            optimizers.held_ids(*self.optimizers),
            self.steps()[1],
            self._records.values(),
        )
        unheld = any(
            id(r.subject.held) not in held and requires_grad(r.subject.value) for r in records
        )
        has_masters = unheld and any(r.is_master for r in records)
        judged = [
            (r.subject, v) for r in records if (v := self._verdict(r, held, unheld, has_masters))
        ]
        trainable = any(verdict.cause is not Cause.FROZEN for _, verdict in judged)
        findings = tuple(
            parameter_finding(s, v, self._ignore, trainable)
            for s, v in (*judged, *self._unregistered)
        )
        watched = f"Watched {counted(steps, 'optimizer step')}."
        if self.idle_steps and not self.passes:
            watched = f"Watched {counted(self.idle_steps, 'optimizer step')} and no backward pass."
        elif not steps:
            passes = "pass" if self.passes == 1 else "passes"
            watched = f"Watched {self.passes:,} backward {passes} and no optimizer step."
        notes = [self.fault, watched, *(self._ignore.unmatched(findings) if self.passes else ())]
        return Content(findings, "parameter", notes=tuple(filter(None, notes)))

    def _verdict(
        self, record: Record, held: set[int], has_unheld: bool, has_masters: bool
    ) -> Verdict | None:
        """None leaves the parameter out of the report."""
        is_held, any_step = id(record.subject.held) in held, self._steps.total() > 0
        is_trainable = requires_grad(record.subject.value)
        if has_masters and record.is_master:
            return None
        if record.steps_reached or record.reached:
            if is_held or not any_step:
                return record.when_reached()
            return (
                REACHED.noting(reached.MASTERS)
                if has_masters
                else reached.not_in_optimizer(registered=True)
            )
        if record.miss is None:
            return idle.left_out() if record.left_out and record.steps and is_trainable else None
        if is_held and is_trainable and any_step and not record.steps:
            return None  # its optimizer's turn never came
        if record.is_stray:
            return optimizers.as_orphan(record.miss, has_unheld)
        if (
            held
            and not is_held
            and not self._judges_unheld
            and record.miss.cause is not Cause.FROZEN
        ):
            return None  # neither trained nor meant to be, as a teacher is
        return record.miss

    def last_pass(self) -> Content:
        """The last backward pass alone, which is what DDP complains of."""
        records = [record for record in self._records.values() if record.latest]
        findings = (
            parameter_finding(r.subject, r.latest, Ignore(()), True) for r in records if r.latest
        )
        return Content(tuple(findings), "parameter")

    def forget_tensors(self) -> None:
        self._records, self._unregistered, self.optimizers = {}, [], []
