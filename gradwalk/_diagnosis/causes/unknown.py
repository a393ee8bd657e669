"""There is too little evidence; the fix says how to get more."""

from __future__ import annotations

from gradwalk._diagnosis.verdict import Verdict
from gradwalk._report.finding import Cause

_RERUN = (
    "    with gradwalk.trace() as t: output = ...  # the whole forward pass\n"
    "    print(gradwalk.explain(output, inputs, trace=t))"
)


#: A reason and a fix for each gap in the evidence.
_GAPS = {
    "untraced": (
        "The graph has no path to it, and a cut leaves no mark there.",
        f"Trace the forward pass:\n{_RERUN}",
    ),
    "truncated": (
        "The trace stopped recording at max_ops, before it had the answer.",
        "Raise max_ops, or trace a shorter run.",
    ),
    "compiled": (
        "Part of the forward pass ran compiled, where no trace can see.",
        'Trace it under torch.compiler.set_stance("force_eager"), or give audit() a function '
        "to run.",
    ),
    "transform": (
        "Part of the forward pass ran inside a torch.func transform, where no trace can "
        "follow values.",
        "Trace the function once on its own, outside vmap or grad.",
    ),
    "kernel": (
        "The output reads memory that no op wrote, so some kernel ran outside torch, and may "
        "have read it.",
        "Wrap that kernel in a custom autograd.Function, with a backward.",
    ),
    "number": (
        "A value computed from it left torch, and there is no source file in which to follow it.",
        "Run the code from a file, or look at where .item(), .tolist() and .numpy() results go.",
    ),
    "uncut": (
        "Its values reach the output with no cut that the trace could see, yet the graph has "
        "no path.",
        "Look for in-place changes after the trace, and for extensions that compute outside "
        "autograd.",
    ),
}
_PARTIAL = (
    "The trace holds only part of the forward pass: some ran before it, after it or on "
    "another thread.",
    f"Trace all of it:\n{_RERUN}",
)


def undetermined(gap: str) -> Verdict:
    return Verdict(Cause.UNDETERMINED, *_GAPS.get(gap, _PARTIAL))


def hidden_by(what: str) -> Verdict:
    if what == "fsdp":
        reason = "FSDP computes with another tensor in its place."
        fix = "Pass the wrapped model itself, so that its parameters can be matched."
    else:
        reason = (
            "The graph holds a reentrant checkpoint, which has no edge to the tensors inside it."
        )
        fix = f"Pass use_reentrant=False, or trace the forward pass:\n{_RERUN}"
    return Verdict(Cause.UNDETERMINED, reason, fix, status="unknown")
