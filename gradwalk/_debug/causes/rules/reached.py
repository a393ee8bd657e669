"""Verdicts and notes on a tensor that does get a gradient."""

from __future__ import annotations

import dataclasses

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.verdict import REACHED, Verdict, label, node_label, site_of
from gradwalk._debug.evidence.case import Case, Reachability
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.load import C

AWAITS_FACTOR = (
    "The gradient is zero for now, since another factor is zero. That factor gets a gradient, so "
    "this ends with the first step, as in LoRA."
)
ALL_ZEROS = (
    "Its .grad was all zeros at every step. If that does not end by itself, audit() with "
    "verify=True names the op."
)


def non_leaf(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input that gets a gradient, but whose .grad stays None because it is no leaf."""
    node = case.facts.maker
    if not node or not case.arrives or not case.is_own:
        return None
    if getattr(case.subject.value, "retains_grad", True):
        return None
    return not_retained(node, case.op_of(node))


def not_retained(node: C.NodeInfo, made: Op | None) -> Verdict:
    """Return the verdict for a tensor that is no leaf and does not retain its gradient."""
    maker = label(made) if made else node_label(node.name)
    reason = f"It is the result of {maker}, not a leaf, so .backward() leaves its .grad as None."
    fix = "Call .retain_grad() on it before backward, or ask torch.autograd.grad for it."
    if node.name.startswith("ToCopyBackward"):
        fix = (
            "To train it, convert before wrapping: nn.Parameter(data.to(...)). To read its "
            "gradient, call .retain_grad()."
        )
    return Verdict(Cause.NON_LEAF, reason, fix, site_of(made), maker, "reachable")


def sound(case: Case, cuts: Cuts) -> Verdict | None:
    """Return the verdict that all is well if a gradient arrives, and otherwise None."""
    return REACHED if case.arrives else None


def with_remarks(case: Case, verdict: Verdict) -> Verdict:
    """Add notes on how the gradient arrives, whichever rule gave the verdict."""
    facts, observed = case.facts, case.observed
    if not facts.wants_gradient:
        return verdict
    if case.has_idle_replicas:
        note = "nn.DataParallel fills its .grad with zeros, so the optimizer does not skip it."
        return dataclasses.replace(verdict, status="reachable").noting(note)
    if verdict.status != "reachable" or case.arrival is Reachability.ZEROS_FOR_NONE:
        return verdict
    notes = []
    if facts.stale:
        notes.append(
            "Its dtype or device changed after the forward pass, so .backward() fills .grad and "
            "autograd.grad gives None."
        )
    if facts.opaque and observed is None and not case.evidence.graph.has_checkpoint():
        notes += _notes_on_opaque_node(case, facts.opaque)
    if observed and observed.gradient == "zeros" and observed.awaits_factor:
        notes.append(AWAITS_FACTOR)
    if case.arrival is Reachability.INSIDE_CHECKPOINT:
        notes.append(
            "The gradient arrives through a reentrant checkpoint, so .backward() delivers it and "
            "autograd.grad does not."
        )
    return verdict.noting(*notes)


def _notes_on_opaque_node(case: Case, node: C.NodeInfo) -> list[str]:
    """Return a note, if one is needed, on a node that all paths cross and that may hide a cut."""
    if node.role == C.FunctionRole.FSDP_HOOK:  # FSDP's hooks drop no gradient.
        return []
    if node.name == "DifferentiableGraphBackward":
        return ["Every path crosses a TorchScript region. verify=True looks for zeros behind it."]
    if node.role != C.FunctionRole.COMPILED:
        return [
            f"Every path crosses a custom Function ({node.name}), whose backward may return None "
            "or zeros. verify=True asks the engine."
        ]
    if case.history and case.history.has_uncut_path:
        return []
    return [
        f"Every path crosses a compiled region ({node.name}), which can hide a cut. To look "
        "inside, trace the whole forward pass, or give audit() a function that runs the model."
    ]
