"""The report on a training loop."""

from __future__ import annotations

from gradwalk._arguments import requires_grad
from gradwalk._diagnosis import optimizers
from gradwalk._diagnosis.causes import idle, reached
from gradwalk._diagnosis.findings import Ignore, parameter_finding
from gradwalk._diagnosis.history import History
from gradwalk._diagnosis.record import Record
from gradwalk._diagnosis.verdict import REACHED, Verdict
from gradwalk._report.content import Content
from gradwalk._report.finding import Cause
from gradwalk._report.names import Folder, counted

#: Begins the one note that every such report has.
WATCHED = "Watched"


def of_all_steps(history: History, ignore: Ignore, judges_unheld: bool) -> Content:
    """`judges_unheld` keeps in the parameters that are neither optimised nor reached."""
    judge = _Judge(history, judges_unheld)
    judged = [(r.subject, verdict) for r in history.records if (verdict := judge.verdict(r))]
    trainable = any(verdict.cause is not Cause.FROZEN for _, verdict in judged)
    findings = tuple(
        parameter_finding(subject, verdict, ignore, trainable)
        for subject, verdict in (*judged, *history.unregistered)
    )
    notes = [history.fault, _extent(history)]
    stepped = history.stepped()
    subjects = (record.subject for record in history.records if judge.waits(record))
    if waiting := [subject.name for subject in subjects if id(subject.held) not in stepped]:
        names = Folder(record.subject.name for record in history.records).summary(waiting)
        notes.append(
            f"The optimizer of {names} took no step. Check that its step() is called, or watch "
            "more steps."
        )
    notes += ignore.unmatched(findings) if history.passes else ()
    return Content(findings, "parameter", notes=tuple(filter(None, notes)))


def of_last_pass(history: History) -> Content:
    """The last backward pass alone, which is what DDP complains of."""
    findings = (
        parameter_finding(record.subject, record.latest, Ignore(()), True)
        for record in history.records
        if record.latest
    )
    return Content(tuple(findings), "parameter")


def _extent(history: History) -> str:
    if history.idle_steps and not history.passes:
        return f"{WATCHED} {counted(history.idle_steps, 'optimizer step')} and no backward pass."
    if steps := history.steps()[1]:
        return f"{WATCHED} {counted(steps, 'optimizer step')}."
    passes = "pass" if history.passes == 1 else "passes"
    return f"{WATCHED} {history.passes:,} backward {passes} and no optimizer step."


class _Judge:
    def __init__(self, history: History, judges_unheld: bool) -> None:
        self._held = optimizers.held_ids(*history.optimizers)
        self._any_step = history.steps()[1] > 0
        self._skips_unheld = bool(self._held) and not judges_unheld
        self._has_unheld = any(
            not self._is_held(record) and requires_grad(record.subject.value)
            for record in history.records
        )
        self._has_masters = self._has_unheld and any(r.is_master for r in history.records)

    def _is_held(self, record: Record) -> bool:
        return id(record.subject.held) in self._held

    def waits(self, record: Record) -> bool:
        """Whether others have stepped, and its optimizer's turn never came."""
        return self._any_step and self._is_held(record) and not record.steps

    def verdict(self, record: Record) -> Verdict | None:
        """None leaves the parameter out of the report."""
        if self._has_masters and record.is_master:
            return None
        if record.steps_reached or record.reached:
            if self._is_held(record) or not self._any_step:
                return record.when_reached()
            if self._has_masters:
                return REACHED.noting(reached.MASTERS)
            return reached.not_in_optimizer(registered=True)
        if record.miss is None:
            is_meant = record.steps and requires_grad(record.subject.value)
            return idle.left_out() if record.left_out and is_meant else None
        if self.waits(record):
            return None
        if record.is_stray:
            return optimizers.as_orphan(record.miss, self._has_unheld)
        is_teacher = not self._is_held(record) and record.miss.cause is not Cause.FROZEN
        return None if is_teacher and self._skips_unheld else record.miss
