"""A log of one pass that has not run, for `audit` and `explain`. The same checks judge it."""

from __future__ import annotations

from collections.abc import Sequence

from gradwalk._causes.decide import Diagnosis
from gradwalk._causes.findings import Draft
from gradwalk._causes.verdict import Verdict
from gradwalk._checks import CHECKS
from gradwalk._checks.check import Loop, Pass, Step
from gradwalk._checks.judgement import judged
from gradwalk._core.arguments import Endpoint
from gradwalk._evidence.case import Case, Evidence
from gradwalk._evidence.subjects import Subject, described
from gradwalk._evidence.trace import Recording
from gradwalk._extension.load import C
from gradwalk._log.log import Log
from gradwalk._log.records import Arrival, Grad, Outcome, PassRecord, Role, StepRecord
from gradwalk._report.content import Content
from gradwalk._weights.roster import Roster
from gradwalk._weights.weight import Bound


def new_loop(recorder: C.Recorder | None) -> Loop:
    log = Log(is_predicted=True, has_ended=True)
    return Loop(log, Roster(log), lambda: [recorder] if recorder else [])


def predict(
    loop: Loop, bound: Bound, evidence: Evidence, verdicts: Sequence[Verdict], demand: C.Demand
) -> None:
    """Logs the pass, and a step of each optimizer in the roster."""
    log, checks = loop.log, [check(loop) for check in CHECKS]
    recording = Recording(evidence.recorder, evidence.outputs) if evidence.recorder else None
    running = Pass(1, bound, evidence, recording, demand=demand)
    arrivals = {w.number: Arrival(v, Grad.UNREAD) for w, v in zip(bound, verdicts, strict=True)}
    log.add_pass(
        PassRecord(1, arrivals, [s for check in checks for s in check.after_pass(running)])
    )
    for holder, optimizer in loop.roster.holders().items():
        step = Step(1, holder, optimizer, *loop.roster.stepped_by(holder, optimizer))
        outcomes = {w.number: Outcome(arrivals[w.number], Grad.UNREAD) for w in step.bound}
        seen = [s for check in checks for s in (*check.before_step(step), *check.after_step(step))]
        log.add_step(StepRecord(1, outcomes, seen))
        log.steps = 1
    log.see(1, *(sighting for check in checks for sighting in check.at_rest()))


def explained(
    outputs: list[Endpoint],
    subjects: Sequence[Subject],
    recorder: C.Recorder | None,
    verify: bool = False,
    are_parameters: bool = False,
    whole: bool = False,
    honours_comments: bool = True,
) -> Content:
    evidence, loop = Evidence(outputs, subjects, recorder, whole), new_loop(recorder)
    diagnosis = Diagnosis(evidence)
    verdicts = diagnosis.verdicts(verify)
    for index, subject in enumerate(subjects):
        if not subject.is_named:
            home = Case(evidence, index).home if verdicts[index].cause else None
            subject.label = f"{subject.name} ({home.name if home else described(subject.value)})"
    role = Role.PARAMETER if are_parameters else Role.INPUT
    bound = {loop.roster.add_bare(subject, role): subject for subject in subjects}
    predict(loop, bound, evidence, verdicts, C.Demand.GRAD_OF_INPUTS)
    draft = Draft("parameter" if are_parameters else "input", is_audit=False)
    draft.honours_comments, draft.notes = honours_comments, diagnosis.notes
    return judged(loop.log, draft).finish()
