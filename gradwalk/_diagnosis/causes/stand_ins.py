"""The output uses another tensor in its place, or what this one was before."""

from __future__ import annotations

import re

from gradwalk._diagnosis.evidence import Op, Site
from gradwalk._diagnosis.verdict import Verdict, at, label
from gradwalk._report.finding import Cause


def enabled_late(switch: Op, use: Op) -> Verdict:
    when = "here" if switch.site.place else "later"
    return Verdict(
        Cause.ENABLED_LATE,
        f"requires_grad was switched on {when}, after the use{at(use.site)}. Autograd does not "
        "look back.",
        "Call .requires_grad_() before that first use, or run the computation again afterwards.",
        switch.site,
        "requires_grad_()",
    )


def derived_input(maker: str, source: str, made: Op | None, use: Op | None) -> Verdict:
    if re.search("slice|select|index|unbind|split|chunk|narrow|gather", maker):
        fix = (
            "Differentiate the whole tensor and slice the gradient, or slice first and run the "
            "forward pass on the slice."
        )
    elif re.search("cat|stack", maker):
        fix = (
            "Differentiate the parts and join their gradients, or join first and run the forward "
            "pass on the result."
        )
    else:
        fix = (
            f"Differentiate the original and apply {maker} to the gradient, or run the forward "
            "pass on this tensor."
        )
    used = at(use.site) if use else ""
    reason = (
        f"It was made by {maker} beside the path to the output, which uses {source} in its "
        f"place{used}."
    )
    return Verdict(Cause.DERIVED_INPUT, reason, fix, made.site if made else Site(), maker)


def changed_after_use(op: Op) -> Verdict:
    return Verdict(
        Cause.DERIVED_INPUT,
        f"This line changed it in place, by {label(op)}. The output used what it held before.",
        "Use the out-of-place form of this op, under another name.",
        op.site,
        label(op),
    )


def swapped_out(swap: Op) -> Verdict:
    fix = "Ask about the new tensor, and build the optimizer after this line."
    if swap.site.called("swap_tensor"):
        fix = (
            "Differentiate the tensors that were passed in, or compute them from the module's "
            "own: dict(model.named_parameters()) keeps the graph, and state_dict() does not."
        )
    reason = (
        "This line put another tensor in its place in the module, and the output uses that one."
    )
    return Verdict(Cause.REPLACED, reason, fix, swap.site, "assignment")


def stale_reference(use: Op, kept_as: str | None = None) -> Verdict:
    where = f" (`{kept_as}`)" if kept_as else ""
    return Verdict(
        Cause.REPLACED,
        "It was put into the module, but this line still used the old tensor, through a "
        f"reference that the module keeps apart from its parameters{where}.",
        "Read the weights from the module's attributes on each forward, or refresh the cached "
        "list there (for an RNN, _flat_weights).",
        use.site,
        label(use),
    )


def copied(op: Op, by: str) -> Verdict:
    return Verdict(
        Cause.REPLACED,
        f"The output uses the copy that {by} made here, and a copy has no link to its original.",
        "Copy a tensor with .clone(). For a module, run the original with "
        "torch.func.functional_call, on weights computed from its named_parameters().",
        op.site,
        by,
    )


def orphaned() -> Verdict:
    return Verdict(
        Cause.REPLACED,
        "The optimizer holds a tensor that the model no longer has, and that the output does not "
        "use.",
        "Build the optimizer after the last change to the model's layers.",
    )
