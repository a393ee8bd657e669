"""Its values go on, and their history is dropped."""

from __future__ import annotations

import dataclasses

from gradwalk._causes.cut import Cut
from gradwalk._causes.verdict import Verdict, at, label
from gradwalk._evidence.trace import Op, Recording
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

_FIXES_FOR_NEW_LEAF = {
    "nn.Parameter()": "Keep the computed tensor as it is, in a variable or a plain attribute. "
    "nn.Parameter is for weights made once, in __init__.",
    "torch.tensor()": "Use the tensor itself: .to(dtype, device) converts it and .clone() "
    "copies it, and both keep the graph.",
    "torch.tensor([...])": "Join the tensors with torch.stack([...]) or torch.cat([...]).",
    "requires_grad_()": "Use the tensor itself, and do not switch requires_grad on here. To read "
    "its gradient, call .retain_grad() on it.",
}


def rewrapped(cut: Cut) -> Verdict | None:
    """A detach may be only the first step of a line that makes a new leaf."""
    for op in cut.line:
        if by := _maker_of_new_leaf(op, cut.after(op)):
            through = f"{by}, which makes a new leaf with no history"
            verdict = cut.verdict(Cause.REWRAPPED, through, _FIXES_FOR_NEW_LEAF[by], by, op=op)
            return dataclasses.replace(verdict, op=by)
    return None


def _maker_of_new_leaf(op: Op, following: Op | None) -> str | None:
    in_same_call = following and following.site.instruction == op.site.instruction
    then = following if in_same_call else None
    if op.kind == C.OpKind.ESCAPE and then and then.kind == C.OpKind.LIFT:
        return "torch.tensor([...])"
    if op.site.called("__new__", "parameter.py"):
        return "nn.Parameter()"
    if op.name == "detach" and not op.site.plumbing and then and then.name == "to":
        return "torch.tensor()"
    return "requires_grad_()" if op.kind == C.OpKind.ENABLE else None


def detached(cut: Cut) -> Verdict:
    op = cut.op

    def through(words: str, fix: str, variant: str, may_be_meant: bool = False) -> Verdict:
        return cut.verdict(Cause.DETACHED, words, fix, variant, may_be_meant=may_be_meant)

    if op.kind in (C.OpKind.STORE, C.OpKind.REFRESH):
        fix = "Use the computed tensor itself, in the place of a write into .data or detach()."
        return through("a write into an alias that autograd does not follow", fix, "alias")
    if not op.name:
        fix = (
            "Find where that tensor is made, by tracing all of the forward pass, and use this one."
        )
        words = "a tensor on the same memory that has no history, as .detach() and .data give"
        return dataclasses.replace(through(words, fix, "unseen"), op="detach()")
    if op.name == "data":
        return through(".data", "Use the tensor itself, without .data.", "data", True)
    if op.name == "set_":
        fix = "Take a view of the tensor itself, and not of its storage."
        return through("its storage, which has no history", fix, "storage")
    if op.site.hides("detach"):
        fix = "Use the tensor itself, in the place of the copy that this line makes."
        return through(f"{label(op)}, inside a call on this line", fix, "hidden", True)
    return through(label(op), f"Remove .{label(op)}.", op.name, True)


def with_provisos(verdict: Verdict, trace: Recording, value: int) -> Verdict:
    """What else it takes for the removal of a detach() to work, and to do no harm."""
    if not verdict.fix or verdict.variant not in ("detach", "detach_", "data"):
        return verdict
    fix, freed_by = verdict.fix, trace.site(trace.query.site_of_freeing_pass(value))
    if freed_by.place:
        fix += f" Pass retain_graph=True{at(freed_by)}, which frees the graph behind it."
    if verdict.site.callers:
        fix += (
            " If its other callers need the cut, keep it, and call a form without it for the loss."
        )
    return dataclasses.replace(verdict, fix=fix)
