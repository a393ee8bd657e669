"""Why does this tensor get no gradient?"""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from gradwalk._causes import one_pass
from gradwalk._causes.decide import Diagnosis
from gradwalk._causes.findings import Draft
from gradwalk._evidence.arguments import Endpoint, flatten_outputs
from gradwalk._evidence.case import Case, Evidence
from gradwalk._evidence.subjects import Subject, described, subjects_of
from gradwalk._extension.load import C
from gradwalk._report.content import Content
from gradwalk._report.report import Report
from gradwalk._torch.compiler import uncompiled
from gradwalk._trace import Trace, paused, recorder_of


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


def explained(
    outputs: list[Endpoint],
    subjects: Sequence[Subject],
    recorder: C.Recorder | None,
    verify: bool = False,
    are_parameters: bool = False,
    whole: bool = False,
    honours_comments: bool = True,
) -> Content:
    evidence = Evidence(outputs, subjects, recorder, whole)
    diagnosis = Diagnosis(evidence)
    draft = Draft("parameter" if are_parameters else "input", is_audit=False)
    draft.honours_comments = honours_comments
    verdicts = diagnosis.verdicts(verify)
    verdicts = one_pass.with_failures(draft, evidence, verdicts, C.Demand.GRAD_OF_INPUTS)
    if are_parameters:
        one_pass.warn_of_idle_terms(draft, evidence, list(range(len(subjects))))
    for index, verdict in enumerate(verdicts):
        subject = subjects[index]
        label = subject.name
        if not subject.is_named:
            home = Case(evidence, index).home if verdict.cause else None
            label += f" ({home.name if home else described(subject.value)})"
        draft.add(subject, verdict, label)
    draft.notes += diagnosis.notes
    return draft.finish()
