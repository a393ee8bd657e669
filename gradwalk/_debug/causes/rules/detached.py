"""Verdicts on values that go on without their history, through a detach() or out of torch."""

from __future__ import annotations

import dataclasses
import itertools
import re

from gradwalk._debug.causes.verdict import Cut, Verdict, at, label
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.trace import Op, Recording, Site
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.load import C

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
    """Explain a cut that makes a new leaf, as nn.Parameter(h) and torch.tensor(h) do.

    The whole statement is searched, since a detach may be only its first step.
    """
    for op in cut.line:
        maker = _maker_of_new_leaf(op, cut.after(op))
        if not maker:
            continue
        through = f"{maker}, which makes a new leaf with no history"
        fix, line = _FIXES_FOR_NEW_LEAF[maker], op.site.nearest
        if maker == "nn.Parameter()" and line:
            other = source.other_registration(line)
            if other:
                fix += (
                    f" The same attribute is made a Parameter{at(Site(other))}, and then refuses a "
                    "plain tensor, so give the computed one another name."
                )
        verdict = cut.verdict(Cause.REWRAPPED, through, fix, maker, op=op)
        return dataclasses.replace(verdict, op=maker)
    return None


def _maker_of_new_leaf(op: Op, following: Op | None) -> str | None:
    """Return the call, as the user writes it, in which `op` makes a new leaf, or else None."""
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
    """Explain a cut as a detach() or its like. This is the last cut rule, so it always applies."""
    op = cut.op

    def through(words: str, fix: str, variant: str, may_be_meant: bool = False) -> Verdict:
        return cut.verdict(Cause.DETACHED, words, fix, variant, may_be_meant=may_be_meant)

    if op.kind in (C.OpKind.STORE, C.OpKind.REFRESH):
        fix = (
            "Use the computed tensor itself, in the place of a write into .data or detach(). To "
            "keep the write, drop .data, and make its target without requires_grad=True: autograd "
            "refuses a write into a leaf."
        )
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
    """Add to the fix what else it takes for removing a detach() to work, and to do no harm."""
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


def straight_through(cut: Cut) -> Verdict | None:
    """Explain the cut in `soft + (hard - soft).detach()`, where it is `hard` that should learn."""
    trace, (op, *after) = cut.trace, cut.path
    if op.kind != C.OpKind.DETACH or not after or after[0].name != "add":
        return None
    differences = [each for each in trace.sources(op) if each.name == "sub"]
    subtracted = {each.number for d in differences for each in trace.sources(d)[1:]}
    if subtracted.isdisjoint(each.number for each in trace.sources(after[0])):
        return None
    through = f"the straight-through estimator{at(op.site)}, which sends it no gradient"
    fix = (
        "Keep the estimator as it is. Give the loss a term on the value from before the estimator, "
        "with no detach() on that, as a codebook's loss is."
    )
    # If a term takes the estimator's result as a constant, it was most likely meant to be the term
    # that the fix asks for, so its line is the one to edit.
    terms = (each for each in trace.readers(after[0]) if each.kind == C.OpKind.DETACH)
    return Cut(trace, [next(terms, op)]).verdict(Cause.DETACHED, through, fix, "estimator")


def baseline(cut: Cut) -> Verdict | None:
    """Explain the cut in `(returns - value.detach()) * log_prob`, if nothing trains `value`."""
    computing = [each for each in cut.path[1:] if each.kind == C.OpKind.COMPUTE]
    if cut.op.kind != C.OpKind.DETACH or not computing or computing[0].name not in ("sub", "rsub"):
        return None
    use = next(
        (each for each in computing if re.search("mul$|pow|square|abs|loss|norm", each.name)), None
    )
    factors = cut.trace.sources(use) if use and use.name == "mul" else []
    if len({factor.number for factor in factors}) != 2:
        return None
    through = "detach(), as a baseline that is subtracted from the weight of another term"
    fix = "Keep the detach(), and train the baseline by a term of its own, such as a squared error."
    return cut.verdict(Cause.DETACHED, through, fix, "baseline")


#: The ops that may prepare a kernel's argument, without computing anything from it.
_MOVES = ("detach", "data", "set_", "to", "contiguous")


def escapes(cut: Cut) -> Verdict | None:
    """Explain a cut at which values leave torch, as a number, an array or an address.

    The op at which they leave may follow a detach on its line, as in `h.detach().numpy()`.
    """
    if launch := _kernel_launch(cut):
        return _through_kernel(cut, launch)
    op = next((op for op in cut.line if op.kind == C.OpKind.ESCAPE), None)
    if op is None:
        return None
    entry = cut.after(op)
    if entry is None or entry.site.instruction != op.site.instruction:
        return _through_python(cut, op, entry)
    if entry.kind == C.OpKind.LIFT:
        return None  # This is torch.tensor([a, b]), which `rewrapped` explains.
    through = f"an argument that {label(entry)} reads as a Python number"
    fix = "Write it with ops that take a tensor there."
    return cut.verdict(Cause.LEFT_TORCH, through, fix, "argument", op=op)


def _kernel_launch(cut: Cut) -> Op | None:
    """Return the data_ptr() op that hands the cut's tensor to a kernel outside torch, or None.

    A library may detach or rewrap a kernel's arguments first, on other lines of the same call.
    """
    call = itertools.takewhile(lambda op: op.site.place == cut.op.site.place, cut.path)
    before = itertools.takewhile(lambda op: op.kind != C.OpKind.COMPUTE or op.name in _MOVES, call)
    return next((op for op in (*cut.line, *before) if op.name == "data_ptr"), None)


def _through_kernel(cut: Cut, op: Op) -> Verdict:
    """Return the verdict for values that pass through a kernel which autograd does not record."""
    verdict = cut.verdict(
        Cause.LEFT_TORCH,
        "code outside torch, such as a Triton, CuPy or C kernel, which was given its address",
        "Launch the kernel from the forward of a custom autograd.Function, and write its backward.",
        "kernel",
        "Autograd records nothing of such a kernel. What it wrote is inferred, from the other "
        "tensors that it was given.",
        op,
    )
    return dataclasses.replace(verdict, suits_caller=True)


def _through_python(cut: Cut, op: Op, entry: Op | None) -> Verdict:
    """Return the verdict for a value that leaves torch at `op`, and seems to return at `entry`."""
    how, variant = label(op), op.name
    fix = f"Compute with the tensor itself, and keep {how} for logging."
    if op.name in ("numpy", "to_dlpack"):
        fix = "Do this computation with torch's ops, or wrap it in a custom autograd.Function."
    elif op.name == "pickle":
        fix = "Use the tensor itself, or its .clone(): what is stored and loaded has no history."
    elif op.name in ("item", "_local_scalar_dense") and op.site.hides("item"):
        how, variant = "a conversion to a Python number", "conversion"
        fix = "Compute with torch's functions, not with float(), int() or those of math."
    back = " on the same line"
    if entry and entry.site.nearest != op.site.nearest:
        back = at(entry.site)
    more = (
        f"The value seems to return to torch{back}; that link is inferred, since no trace "
        "follows Python's numbers."
    )
    through = f"{how}, where the value leaves torch"
    return cut.verdict(Cause.LEFT_TORCH, through, fix, variant, more, op)


def term_is_number() -> Verdict:
    """Return the verdict for a loss term that is a Python number."""
    return Verdict(
        Cause.LEFT_TORCH,
        "The term is a Python number, not a tensor.",
        "Pass the tensor, without .item() or float().",
        variant="term",
    )
