"""There is too little evidence; the fix says how to get more."""

import dataclasses

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.verdict import Cut, Verdict, label
from gradwalk._debug.evidence.case import Case, Reachability
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.compiler import is_compilers_code
from gradwalk._walk.load import C

_RERUN = (
    "    with gradwalk.trace() as t: output = ...  # the whole forward pass\n"
    "    print(gradwalk.explain(output, inputs, trace=t))"
)


def _undetermined(variant: str, reason: str, fix: str) -> Verdict:
    return Verdict(Cause.UNDETERMINED, reason, fix, variant=variant)


def hidden(case: Case, cuts: Cuts) -> Verdict | None:
    """It cannot even be told whether a gradient arrives."""
    if case.arrival is Reachability.UNKNOWN:
        verdict = _undetermined(
            "checkpoint",
            "The graph holds a reentrant checkpoint, which has no edge to the tensors inside it.",
            f"Pass use_reentrant=False, or trace the forward pass:\n{_RERUN}",
        )
    elif case.arrives:
        if case.observed or not _is_behind_unread_region(case):
            return None
        verdict = in_compiled_code()
    # FSDP makes new views at each forward pass; with a source, the outputs used older ones.
    elif case.subject.is_hidden or (not case.is_own and case.facts.source is not None):
        verdict = _undetermined(
            "fsdp",
            "FSDP computes with another tensor in its place.",
            "Pass the wrapped model itself, so that its parameters can be matched.",
        )
    else:
        return None
    return dataclasses.replace(verdict, status="unknown")


def _is_behind_unread_region(case: Case) -> bool:
    node = case.facts.opaque
    may_be = case.arrival is Reachability.INSIDE_CHECKPOINT or (
        node is not None and (node.role == C.FunctionRole.COMPILED or case.evidence.has_regions)
    )
    return may_be and case.gap == C.TraceGap.COMPILED


def made_by_compiler(cut: Cut) -> Verdict | None:
    """The runtime of a compiled region detaches, and turns grad mode off, for its own reasons."""
    is_compilers = cut.op.kind == C.OpKind.REGION or any(
        map(is_compilers_code, cut.op.site.plumbing)
    )
    return in_compiled_code() if is_compilers else None


def too_little_evidence(case: Case, cuts: Cuts) -> Verdict | None:
    history, gap = case.history, case.gap
    if history is None:
        return _undetermined(
            "untraced",
            "The graph has no path to it, and a cut leaves no mark there.",
            f"Trace the forward pass:\n{_RERUN}",
        )
    if gap == C.TraceGap.COMPILED:
        return in_compiled_code()
    if history.has_uncut_path:
        return no_cut_seen()
    if gap == C.TraceGap.TRUNCATED:
        return _undetermined(
            "truncated",
            "The trace stopped recording at max_ops, before it had the answer.",
            "Raise max_ops, or trace a shorter run.",
        )
    if gap == C.TraceGap.TRANSFORM:
        return _undetermined(
            "transform",
            "Part of the forward pass ran inside a torch.func transform, where no trace can "
            "follow values.",
            "Trace the function once on its own, outside vmap or grad.",
        )
    if gap == C.TraceGap.KERNEL:
        return _undetermined(
            "kernel",
            "The output reads memory that no op wrote, so some kernel ran outside torch, and may "
            "have read it.",
            "Wrap that kernel in a custom autograd.Function, with a backward.",
        )
    is_unseen_result = case.facts.maker and case.is_own and not history.was_seen
    return partial_trace() if gap is not None or is_unseen_result else None


def partial_trace() -> Verdict:
    return _undetermined(
        "partial",
        "The trace holds only part of the forward pass: some ran before it, after it or on a "
        "thread that it did not follow.",
        f"Trace all of it:\n{_RERUN}",
    )


def untraced_step() -> Verdict:
    return _undetermined(
        "untraced-step",
        "The graph had no path to it, at a step that was not traced.",
        "Trace every step, with `--steps all` or steps=None.",
    )


def in_compiled_code() -> Verdict:
    return _undetermined(
        "compiled",
        "Part of the forward pass ran as compiled code that gradwalk could not look into.",
        'Trace it under torch.compiler.set_stance("force_eager"), or audit the model before it is '
        "compiled.",
    )


def no_cut_seen() -> Verdict:
    return _undetermined(
        "uncut",
        "Its values reach the output with no cut that the trace could see, yet the graph has no "
        "path.",
        "Look for in-place changes after the trace, and for extensions that compute outside "
        "autograd.",
    )


def not_recorded(op: Op) -> Verdict:
    verdict = _undetermined(
        "not-recorded",
        f"{label(op)} has a derivative and grad mode was on, yet the graph has no edge for this "
        "result of it.",
        "Look for code that bypasses autograd around this line. If this is a side result, such as "
        "a norm's statistics, compute it with ops of its own.",
    )
    return dataclasses.replace(verdict, site=op.site, op=label(op))


def number_not_followed(escape: Op) -> Verdict:
    verdict = _undetermined(
        "number",
        f"It feeds the output through no tensor. A value computed from it left torch here, by "
        f"{label(escape)}, and Python's numbers cannot be traced.",
        "If that value comes back into the loss, compute with the tensor itself. If it is only "
        "logged, add the result to the loss, or remove or freeze what computes it.",
    )
    return dataclasses.replace(verdict, site=escape.site, op=label(escape))


def grad_stayed_none() -> Verdict:
    return _undetermined(
        "grad-none",
        "The graph leads to it, but its .grad was None after every backward pass.",
        "If the gradients come from autograd.grad, assign them to .grad. Otherwise audit() with "
        "verify=True finds where they are lost.",
    )
