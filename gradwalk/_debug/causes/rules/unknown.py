"""Verdicts for when there is too little evidence. Each fix says how to get more."""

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
    """Explain an input for which the evidence cannot even tell whether a gradient arrives."""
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
    # FSDP makes new views at each forward pass. If there is a source, the outputs used older views.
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
    """Return whether the input may lie behind compiled code that the trace could not look into."""
    node = case.facts.opaque
    if case.arrival is not Reachability.INSIDE_CHECKPOINT:
        if node is None:
            return False
        if node.role != C.FunctionRole.COMPILED and not case.evidence.has_regions:
            return False
    return case.gap == C.TraceGap.COMPILED


def made_by_compiler(cut: Cut) -> Verdict | None:
    """Return `undetermined` for a cut that is a compiled region, or that its runtime made.

    That runtime detaches tensors, and turns grad mode off, for its own reasons.
    """
    op = cut.op
    if op.kind == C.OpKind.REGION or any(map(is_compilers_code, op.site.plumbing)):
        return in_compiled_code()
    return None


def too_little_evidence(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain why the trace cannot prove that the input took no part, or return None if it can."""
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
    """Return the verdict for a trace that holds only part of the forward pass."""
    return _undetermined(
        "partial",
        "The trace holds only part of the forward pass: some ran before it, after it or on a "
        "thread that it did not follow.",
        f"Trace all of it:\n{_RERUN}",
    )


def untraced_step() -> Verdict:
    """Return the verdict for a weight that got no gradient at a step that was not traced."""
    return _undetermined(
        "untraced-step",
        "The graph had no path to it, at a step that was not traced.",
        "Trace every step, with `--steps all` or steps=None.",
    )


def in_compiled_code() -> Verdict:
    """Return the verdict for a forward pass with compiled code that could not be looked into."""
    return _undetermined(
        "compiled",
        "Part of the forward pass ran as compiled code that gradwalk could not look into.",
        'Trace it under torch.compiler.set_stance("force_eager"), or audit the model before it is '
        "compiled.",
    )


def no_cut_seen() -> Verdict:
    """Return the verdict for an input that gets no gradient, though the trace shows no cut."""
    return _undetermined(
        "uncut",
        "Its values reach the output with no cut that the trace could see, yet the graph has no "
        "path.",
        "Look for in-place changes after the trace, and for extensions that compute outside "
        "autograd.",
    )


def not_recorded(op: Op) -> Verdict:
    """Return the verdict for an op that should have made an edge in the graph, and did not."""
    verdict = _undetermined(
        "not-recorded",
        f"{label(op)} has a derivative and grad mode was on, yet the graph has no edge for this "
        "result of it.",
        "Look for code that bypasses autograd around this line. If this is a side result, such as "
        "a norm's statistics, compute it with ops of its own.",
    )
    return dataclasses.replace(verdict, site=op.site, op=label(op))


def number_not_followed(escape: Op) -> Verdict:
    """Return the verdict for a value that left torch as a number, and may have come back unseen."""
    verdict = _undetermined(
        "number",
        f"It feeds the output through no tensor. A value computed from it left torch here, by "
        f"{label(escape)}, and Python's numbers cannot be traced.",
        "If that value comes back into the loss, compute with the tensor itself. If it is only "
        "logged, add the result to the loss, or remove or freeze what computes it.",
    )
    return dataclasses.replace(verdict, site=escape.site, op=label(escape))


def grad_stayed_none() -> Verdict:
    """Return the verdict for a weight that the graph leads to, but whose .grad stayed None."""
    return _undetermined(
        "grad-none",
        "The graph leads to it, but its .grad was None after every backward pass.",
        "If the gradients come from autograd.grad, assign them to .grad. Otherwise audit() with "
        "verify=True finds where they are lost.",
    )
