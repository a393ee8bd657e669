"""Say why a tensor gets no gradient: `gradwalk.explain`.

No backward pass has to run. The pass is predicted and written into a log, which the checks judge.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Loop, OptimizerStep
from gradwalk._debug.checks.judgement import CHECKS, judged
from gradwalk._debug.evidence.case import Case, Evidence
from gradwalk._debug.evidence.subjects import Subject, described, subjects_of
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.log.log import Grad, Log, Outcome, PassRecord, Received, Role
from gradwalk._debug.log.roster import Roster
from gradwalk._debug.log.weight import Bound
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.report import Report
from gradwalk._debug.trace import Trace, paused, recorder_of
from gradwalk._walk.arguments import Endpoint, flatten_outputs
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import C


@uncompiled
def explain(
    outputs: object, inputs: object, *, trace: Trace | None = None, verify: bool = False
) -> Report:
    """Tell whether each input gets a gradient and, if not, the cause, the line and the fix.

    >>> x = torch.ones(4, requires_grad=True)
    >>> finding = gradwalk.explain(x.sum(), {"head": x[:2]})["head"]
    >>> print(finding.cause, "-", finding.fix)
    derived-input - Differentiate the whole tensor and slice the gradient, ...

    A cut leaves no mark in the graph, so most causes need a `trace` of the forward pass; None
    means the one that is open. `verify=True` also runs backward, to find gradients that are zero,
    NaN or Inf, and custom Functions that return None. Hooks then run, but the graph and `.grad`
    stay as they were.
    """
    recorder = recorder_of(trace)
    roots = flatten_outputs(outputs)
    subjects = subjects_of(inputs)
    with paused():
        return Report(explained(roots, subjects, recorder, verify, isinstance(inputs, nn.Module)))


def new_loop(recorder: C.Recorder | None) -> Loop:
    """Return an empty Loop for a pass that is only predicted."""
    log = Log(is_predicted=True, has_ended=True)
    return Loop(log, Roster(log), lambda: [recorder] if recorder else [])


def predict(
    loop: Loop, bound: Bound, evidence: Evidence, verdicts: Sequence[Verdict], demand: C.Demand
) -> None:
    """Log a pass that has these verdicts, and then one step of each optimizer in the roster."""
    log, checks = loop.log, [check(loop) for check in CHECKS]
    recording = Recording(evidence.recorder, evidence.outputs) if evidence.recorder else None
    running = BackwardPass(1, bound, evidence, recording, demand=demand)
    arrivals = {
        weight.number: Received(verdict, Grad.UNREAD)
        for weight, verdict in zip(bound, verdicts, strict=True)
    }
    entries = [entry for check in checks for entry in check.after_pass(running)]
    log.add_pass(PassRecord(1, arrivals, entries))
    for handle, optimizer in loop.roster.optimizers().items():
        step = OptimizerStep(1, handle, optimizer, loop.roster)
        outcomes = {w.number: Outcome(arrivals[w.number], Grad.UNREAD) for w in step.bound}
        for check in checks:
            log.see(1, *check.before_step(step), *check.after_step(step))
        log.add_step(1, outcomes)
    log.see(1, *(entry for check in checks for entry in check.at_end(False)))


def explained(
    outputs: list[Endpoint],
    subjects: Sequence[Subject],
    recorder: C.Recorder | None,
    verify: bool = False,
    are_parameters: bool = False,
    whole: bool = False,
    honours_comments: bool = True,
) -> Content:
    """Diagnose each subject, and return the content of the report.

    `whole` says that the trace holds the entire forward pass. `honours_comments` says whether `#
    gradwalk: ignore` counts.
    """
    evidence, loop = Evidence(outputs, subjects, recorder, whole), new_loop(recorder)
    diagnosis = Diagnosis(evidence)
    verdicts = diagnosis.verdicts(verify)
    if not are_parameters:
        verdicts = [verdict.for_input_of_grad() for verdict in verdicts]
    for index, subject in enumerate(subjects):
        if not subject.is_named:
            home = Case(evidence, index).home if verdicts[index].cause else None
            description = home.name if home else described(subject.value)
            subject.label = f"{subject.name} ({description})"
    role = Role.PARAMETER if are_parameters else Role.INPUT
    bound = {loop.roster.add_bare(subject, role): subject for subject in subjects}
    predict(loop, bound, evidence, verdicts, C.Demand.GRAD_OF_INPUTS)
    draft = Draft("parameter" if are_parameters else "input", is_audit=False)
    draft.honours_comments, draft.notes = honours_comments, diagnosis.notes
    return judged(loop.log, draft).finish()
