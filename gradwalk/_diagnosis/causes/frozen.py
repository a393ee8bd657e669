"""It does not require grad."""

from __future__ import annotations

import dataclasses

from gradwalk._diagnosis.evidence import Op
from gradwalk._diagnosis.verdict import Verdict
from gradwalk._report.finding import Cause


def as_given(is_discrete: bool, is_parameter: bool) -> Verdict:
    if is_discrete:
        return Verdict(
            Cause.FROZEN,
            "Integer and boolean tensors cannot require grad.",
            "Differentiate the float tensor that is made from it, such as the embeddings of token "
            "ids, or make it a float tensor with requires_grad=True from the start.",
        )
    fix = "Call .requires_grad_() on it before the forward pass."
    if not is_parameter:
        fix += " If it came from state_dict(), take it from named_parameters() instead."
    return Verdict(Cause.FROZEN, "requires_grad is False.", fix)


def by_switch(op: Op, is_own: bool, flagged_module: str | None) -> Verdict:
    if not is_own:
        reason = "It is computed only from tensors that do not require grad; this line froze them."
        fix = (
            "Call .requires_grad_() on the model's input before the forward pass. The weights "
            "can stay frozen."
        )
    elif flagged_module:
        reason = (
            "This line turned requires_grad off. `requires_grad = True` was set on the "
            f"{flagged_module} module, where it is a plain attribute that nothing reads."
        )
        fix = "Call module.requires_grad_(True), which reaches the module's parameters."
    else:
        reason = "This line turned requires_grad off."
        fix = "Leave it out here, or call .requires_grad_() on it before the forward pass."
    return Verdict(Cause.FROZEN, reason, fix, op.site, "requires_grad_()")


def by_cut(cut: Verdict) -> Verdict:
    reason = f"requires_grad is False, since it was made through {cut.op} on this line."
    if cut.cause is Cause.NO_GRAD:
        reason = "requires_grad is False, since it was computed here with grad mode off."
    return dataclasses.replace(cut, cause=Cause.FROZEN, reason=reason, status="unreachable")


def constant_term(is_number: bool) -> Verdict:
    if is_number:
        reason = "The term is a Python number, not a tensor."
        return Verdict(Cause.LEFT_TORCH, reason, "Pass the tensor, without .item() or float().")
    reason = "The term is computed from no trainable parameter of the model."
    return Verdict(
        Cause.FROZEN,
        reason,
        "Compute it from the model's output, or unfreeze what it should train.",
    )
