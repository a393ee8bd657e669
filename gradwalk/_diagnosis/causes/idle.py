"""It has no part in the output, or in the backward pass."""

from __future__ import annotations

import dataclasses

from gradwalk._diagnosis.evidence import Op
from gradwalk._diagnosis.verdict import Verdict, at, label
from gradwalk._report.finding import Cause


def dead_end(op: Op, of_a_gradient: bool) -> Verdict:
    reason = "The result of this line never fed the output."
    fix = (
        "Add the result to the loss or pass it on. If it is not needed, remove or freeze what "
        "computes it."
    )
    if of_a_gradient:
        reason += (
            " The output is made from a gradient, and a gradient does not depend on a tensor in "
            "which the function is linear."
        )
        fix = (
            "If the higher derivative should not be zero, add a smooth non-linearity such as "
            "tanh. Otherwise add this result to the loss, or treat the derivative as zero."
        )
    return Verdict(Cause.DEAD_END, reason, fix, op.site, label(op))


def unused(module_ran: bool | None) -> Verdict:
    if module_ran is None:
        reason = "Never read in the traced forward pass."
        fix = (
            "Check that the code which uses it runs, inside the trace, and uses this very "
            "tensor. If it is not needed, remove or freeze it."
        )
    elif module_ran:
        reason = "Never read in the traced forward pass, though the module that owns it ran."
        fix = "Use it in that module's forward, or remove or freeze it."
    else:
        reason = (
            "Never read in the traced forward pass, since the module that owns it was not called."
        )
        fix = (
            "Call the module, on the traced thread, or give the input that makes it run. If it is "
            "not needed, remove or freeze it."
        )
    return Verdict(Cause.UNUSED, reason, fix)


def only_looked_at(never_read: Verdict) -> Verdict:
    reason = never_read.reason.replace("Never read", "Read only for a Python value")
    return dataclasses.replace(never_read, reason=reason)


def bypassed_by_attention() -> Verdict:
    return Verdict(
        Cause.UNUSED,
        "Never read: nn.MultiheadAttention takes the weight out of out_proj, and never calls it.",
        "Put the adapter on the attention module itself, not on its out_proj.",
    )


def left_out() -> Verdict:
    return Verdict(
        Cause.LEFT_OUT,
        "Its optimizer stepped, but no backward pass had it among its `inputs`.",
        "Add it to `inputs`, or leave that argument out. If it is not meant to train, freeze it.",
    )


def may_return(escape: Op) -> str:
    return (
        f"A value computed from it left torch by {label(escape)}{at(escape.site)}. No way back was "
        "found, but Python's numbers cannot be traced: if it does return, that line is the cut."
    )
