"""Why does this tensor get no gradient?"""

from __future__ import annotations

from torch import nn

from gradwalk._core.arguments import flatten_outputs
from gradwalk._core.compiler import uncompiled
from gradwalk._evidence.subjects import subjects_of
from gradwalk._report.report import Report
from gradwalk._session.prediction import explained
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
