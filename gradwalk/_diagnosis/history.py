"""What happened to each parameter over several backward passes and optimizer steps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._arguments import Endpoint, requires_grad
from gradwalk._diagnosis import optimizers
from gradwalk._diagnosis.causes import reached
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.findings import Ignore, parameter_finding
from gradwalk._diagnosis.subjects import Subject
from gradwalk._diagnosis.verdict import REACHED, Verdict
from gradwalk._diagnosis.verify import has_values
from gradwalk._native import C
from gradwalk._report.content import Content
from gradwalk._report.finding import Cause
from gradwalk._report.names import counted

#: How little each cause tells; a cut, which tells most, counts as 0.
_VAGUENESS = {Cause.DEAD_END: 1, Cause.UNUSED: 2, Cause.UNDETERMINED: 3}


@dataclasses.dataclass
class Record:
    subject: Subject
    is_stray: bool = False
    latest: Verdict | None = None  # in the last backward pass
    miss: Verdict | None = None  # the most telling failure, up to its optimizer's first step
    reached: bool = False  # since that optimizer's last step
    ever_reached: bool = False
    steps: int = 0
    steps_reached: int = 0
    counted_at: int = 0  # the pass after which its last step was counted

    def add(self, verdict: Verdict) -> None:
        self.latest = verdict
        if verdict.status == "reachable" and verdict.cause is None:
            self.reached = self.ever_reached = True
            return
        old, new = (
            _VAGUENESS.get(v.cause, 0) if v and v.cause else 9 for v in (self.miss, verdict)
        )
        # On a tie, the pass just before its own step is the one that was meant to train it.
        if new < old or (new == old and not self.steps):
            self.miss = verdict


def _has_grad(subject: Subject, held: Tensor) -> bool:
    """As when set by hand, or by another rank. A flat parameter's is not the subject's own."""
    return held.numel() == subject.values and held.grad is not None and has_values(held.grad)


class History:
    def __init__(self, ignore: Ignore, judges_unheld: bool) -> None:
        self._ignore, self._judges_unheld = ignore, judges_unheld
        self._records: dict[str, Record] = {}
        self._steps: collections.Counter[int] = collections.Counter()
        self._unregistered: optimizers.Judged = []
        self.optimizers: list[Optimizer] = []
        self.passes = 0
        self.fault = ""

    def enrol(self, parameters: Sequence[Subject], strays: Sequence[Subject]) -> None:
        """Names stay, but what stands for them may change from pass to pass, as under FSDP."""
        for subjects, are_strays in ((parameters, False), (strays, True)):
            for subject in subjects:
                self._records.setdefault(
                    subject.name, Record(subject, are_strays)
                ).subject = subject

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
        records = [r for r in self._records.values() if not chosen or id(r.subject.value) in chosen]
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

    def add_step(self, optimizer: Optimizer) -> None:
        self._steps[id(optimizer)] += 1
        held = {id(tensor): tensor for _, tensor in optimizers.held_by([optimizer])}
        for record in self._records.values():
            tensor = held.get(id(record.subject.held))
            if tensor is None or record.counted_at == self.passes:
                continue  # a wrapper's step, or no new pass
            record.counted_at = self.passes
            record.steps += 1
            record.steps_reached += record.reached or (
                not record.ever_reached and _has_grad(record.subject, tensor)
            )
            record.reached = False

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
        held, steps = optimizers.held_ids(*self.optimizers), self.steps()[1]
        unheld = any(
            id(r.subject.held) not in held and requires_grad(r.subject.value)
            for r in self._records.values()
        )
        judged = [
            (r.subject, v) for r in self._records.values() if (v := self._verdict(r, held, unheld))
        ]
        trainable = any(verdict.cause is not Cause.FROZEN for _, verdict in judged)
        findings = tuple(
            parameter_finding(s, v, self._ignore, trainable)
            for s, v in (*judged, *self._unregistered)
        )
        watched = f"Watched {counted(steps, 'optimizer step')}."
        if not steps:
            passes = "pass" if self.passes == 1 else "passes"
            watched = f"Watched {self.passes:,} backward {passes} and no optimizer step."
        notes = [self.fault, watched, *(self._ignore.unmatched(findings) if self.passes else ())]
        return Content(findings, "parameter", notes=tuple(filter(None, notes)))

    def _verdict(self, record: Record, held: set[int], model_has_unheld: bool) -> Verdict | None:
        """None leaves the parameter out of the report."""
        subject, is_held = record.subject, id(record.subject.held) in held
        if record.steps_reached or record.reached:
            if not is_held and self._steps.total():
                return reached.not_in_optimizer(registered=True)
            if record.miss and 0 < record.steps_reached < record.steps:
                return REACHED.noting(
                    reached.only_sometimes(record.steps_reached, record.steps, record.miss)
                )
            return REACHED
        if record.miss is None or (
            is_held and not record.steps and self._steps.total() and requires_grad(subject.value)
        ):
            return None  # its optimizer's turn never came
        if record.is_stray:
            return optimizers.as_orphan(record.miss, model_has_unheld)
        if (
            not is_held
            and held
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
