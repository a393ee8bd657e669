"""Verdicts on a gradient that arrives, but is all zeros."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.verdict import Verdict, label, node_label, site_of
from gradwalk._debug.evidence.case import Case, Reachability
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.report.names import ranges
from gradwalk._walk.load import C


def zero_gradient(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a gradient that arrives as zeros, naming the op that makes them if it is known."""
    facts, observed = case.facts, case.observed
    if not case.arrives:
        return None
    if facts.opaque and case.evidence.has_regions and case.history:
        is_refuted = observed is not None and observed.gradient == "values"
        if not is_refuted and case.gap is None:
            op = case.op(case.history.zeroed_by)
            if op:
                return always(label(op), op)
    if observed and observed.cancelled_at:
        return _cancelled(observed.cancelled_at, case.op_of(observed.cancelled_at))
    is_zero = facts.fed and not facts.live
    # Behind a norm over one element, the engine may give rounding noise for zeros.
    if observed and not (is_zero and facts.zeroer and "Norm" in facts.zeroer.name):
        is_zero = observed.gradient == "zeros" and not observed.awaits_factor
    if not is_zero and case.arrival is not Reachability.ZEROS_FOR_NONE:
        return None
    cut = cuts.first(case) if facts.opaque or not is_zero else None
    if cut:
        return dataclasses.replace(cut, cause=Cause.ZERO_GRADIENT, status="reachable").noting(
            "A checkpoint or custom Function turns the missing gradient into zeros, so .grad is "
            "not None."
        )
    node = observed.ended_at if observed and facts.live else facts.zeroer
    if observed and observed.underflows:
        return _underflow(node, case.op_of(node))
    if node is None:
        return _zeros(
            "A gradient is sent to it, and arrives as zeros.",
            "Look for a hook on the tensor that sets its gradient to zero.",
            "hook",
        )
    if node.role == C.FunctionRole.REENTRANT:
        return _inside_checkpoint(case.hidden_functions, case.op_of(node))
    op = case.op_of(node)
    name = label(op) if op else node_label(node.name)
    if not facts.live:
        return always(name, op)
    return _on_this_batch(node, name, op, observed is not None and observed.has_zero_factor)


def _cancelled(node: C.NodeInfo, op: Op | None) -> Verdict:
    """Return the verdict for two gradients of one tensor that cancel each other."""
    name = label(op) if op else node_label(node.name)
    reason = (
        f"The gradient that {name} sends back cancels against another for the same tensor, down to "
        "rounding noise. So the output does not change with that tensor."
    )
    if node.name.startswith("Div"):
        fix = (
            "Detach one of the two uses. If the tensor is divided by its own sum or norm, take "
            "that over more than one element, or leave the division out."
        )
    else:
        fix = "Detach one of the uses that undo each other, or leave one out."
    return _zeros(reason, fix, "cancelled", name, op)


def _underflow(node: C.NodeInfo | None, op: Op | None) -> Verdict:
    """Return the verdict for a gradient that underflows to zero in float16."""
    name: str | None = None
    if op:
        name = label(op)
    elif node:
        name = node_label(node.name)
    where = f", at {name}" if name else ""
    reason = (
        f"The gradient underflows to zero in float16{where}. With the loss scaled up, it arrives."
    )
    fix = (
        "Scale the loss with torch.amp.GradScaler, under autocast and with the weights in float32. "
        "Or use bfloat16."
    )
    return _zeros(reason, fix, "underflow", name, op)


def suspect(case: Case) -> Verdict | None:
    """Return the verdict to give if the input's .grad stays None or zero, despite a sound path.

    It blames a custom Function or a reentrant checkpoint, and is None if neither is suspected.
    """
    if calls := case.hidden_functions:
        return _inside_checkpoint(calls, None)
    node = case.facts.withholder
    if node is None or node.role != C.FunctionRole.CUSTOM:
        return None
    op = case.op_of(node)
    return _from_function(label(op) if op else node_label(node.name), op)


def _inside_checkpoint(calls: list[Op], checkpoint: Op | None) -> Verdict:
    """Return the verdict for a gradient that is lost inside a reentrant checkpoint.

    `calls` are the custom Functions on its path in there. If there is only one, that is blamed.
    """
    if len(calls) == 1:
        return _from_function(label(calls[0]), calls[0])
    reason = "Its gradient is lost inside a reentrant checkpoint, whose nodes the graph hides."
    fix = "Pass use_reentrant=False, and audit() with verify=True names the op."
    return _zeros(reason, fix, Rule.OPAQUE_NODE, "checkpoint()", checkpoint)


def _from_function(name: str, op: Op | None) -> Verdict:
    """Return the verdict for a custom backward that returned only zeros or None."""
    reason = f"The backward of {name} got a gradient, and returned only zeros or None for it."
    fix = (
        "Return this argument's true gradient from backward. If that is computed by running "
        "a model inside, audit the model by itself: a cut in it comes out as zeros."
    )
    return _zeros(reason, fix, Rule.OPAQUE_NODE, name, op)


def _zeros(
    reason: str, fix: str, variant: str, name: str | None = None, op: Op | None = None
) -> Verdict:
    return Verdict(Cause.ZERO_GRADIENT, reason, fix, site_of(op), name, "reachable", variant)


def always(name: str, op: Op | None) -> Verdict:
    """Return the verdict for an op whose derivative is zero, whatever the values of its input."""
    if re.match("softmax|log_softmax|cross_entropy", name.lstrip("_")):
        reason = f"{name} runs over one element here, so its result is the same for any input."
        fix = (
            "Take the softmax over all the scores, before selecting any, and check its dim. For "
            "one score that means yes or no, use torch.sigmoid."
        )
        if not name.lstrip("_").startswith("softmax"):
            fix = (
                "For one logit, use F.binary_cross_entropy_with_logits (nn.BCEWithLogitsLoss), "
                "with float targets. Otherwise give it a logit for each class, and check its dim."
            )
        return _zeros(reason, fix, "softmax", name, op)
    if re.search("(layer|group)_norm", name):
        reason = f"{name} runs over one element here, so its result is its bias for any input."
        fix = "Leave the norm out, or take it over more than one element."
        return _zeros(reason, fix, "norm", name, op)
    if re.match(r"mul(tiply)?_?\(", name):
        fix = "Give that term a weight other than zero. If it is meant to be off, freeze these."
        return _zeros(
            "Every path crosses a product with the number zero.", fix, Rule.TIMES_ZERO, name, op
        )
    if name.startswith("grid_sampler"):
        reason = f'With mode="nearest", the derivative of {name} by the grid is zero everywhere.'
        return _zeros(reason, 'Pass mode="bilinear".', "nearest", name, op)
    if re.match("normal|bernoulli|poisson|uniform", name):
        variant = "noise"
        fix = "Draw the noise apart, as in `mean + std * torch.randn_like(std)`, or use rsample()."
    elif re.match(r"(copy|fill|zero)_?\(", name):
        variant = "overwritten"
        fix = "This op overwrites the tensor. Write into another one, or add to it."
    else:
        variant = "flat"
        fix = (
            "Use a smooth stand-in such as sigmoid or tanh, or pass the gradient straight "
            "through with `x + (hard - x).detach()`."
        )
    reason = f"Every path crosses {name}, whose derivative is zero everywhere."
    return _zeros(reason, fix, variant, name, op)


def ended_at(node: C.NodeInfo, op: Op | None) -> Verdict:
    """Return the verdict for a gradient that was seen to turn to zeros at this node."""
    return _on_this_batch(node, label(op) if op else node_label(node.name), op, False)


#: The ops whose derivative is zero over a whole range of their input.
SATURATES = re.compile("Relu|Threshold|Clamp|Hard|Sigmoid|Tanh|Softmax|Exp|Gelu|Silu|Elu|Max|Min")


def for_good(on_this_batch: Verdict, ending: C.Ending) -> Verdict | None:
    """Return the verdict for zeros that last for many steps, or None if they may be correct.

    They may be correct at a weight's own op, whose input may be zeros, and for a part of a tensor
    that is not selected.
    """
    node = ending.node
    if node is None or ending.awaits_factor or node.rearrangement != C.Rearrangement.NONE:
        return None
    if node.role is not None:
        return on_this_batch
    reason = f"At step after step, the gradient turns to zeros at {on_this_batch.op}."
    if SATURATES.match(node.name):
        fix = (
            "That op's inputs are all where it is flat. Use one that is not, such as leaky_relu() "
            "or softplus(), or keep them from getting there: lower the rate, or clip the gradients."
        )
        return dataclasses.replace(on_this_batch, reason=reason, fix=fix, variant=Rule.SATURATED)
    if ending.is_own:
        return None
    fix = "Check that op's other factor, mask or condition. If it is meant, freeze these weights."
    return dataclasses.replace(on_this_batch, reason=reason, fix=fix, variant="zeroed")


def _on_this_batch(node: C.NodeInfo, name: str, op: Op | None, has_zero_factor: bool) -> Verdict:
    """Return the verdict for a node that gave zeros on this batch, but need not on every batch."""
    if node.role == C.FunctionRole.COMPILED:
        reason = f"The backward of {name} got a gradient, and returned only zeros for it."
        fix = "Audit the model uncompiled, with verify=True, to find the op that gives zeros."
        return _zeros(reason, fix, Rule.OPAQUE_NODE, name, op)
    if node.role is not None:
        return _from_function(name, op)
    if node.rearrangement == C.Rearrangement.PART:
        reason = f"It went into a joined tensor, of which {name} takes only other parts here."
        fix = "Check the index. If its part is not needed, remove or freeze what computes that."
        return _zeros(reason, fix, "part", name, op)
    if has_zero_factor:
        reason = (
            f"The gradient turns to zeros at {name}, where the other factor is zero and gets no "
            "gradient either."
        )
        fix = (
            "Start one of the factors at values other than zero, and check masks and loss weights."
        )
        return _zeros(reason, fix, "factor", name, op)
    reason = f"On this batch, the gradient turns to zeros at {name}."
    fix = "Look at that op's inputs: they may be saturated, clamped, masked or never selected."
    return _zeros(reason, fix, "batch", name, op)


def at_every_step() -> Verdict:
    """Return the verdict for an optimizer whose gradients were all zeros at every step."""
    return _zeros(
        "At every step, each gradient that its optimizer had was all zeros.",
        "Check for a loss that is constant, or multiplied by zero. audit() with verify=True names "
        "the op.",
        "every-step",
    )


def starved(names: str, experts: Sequence[int], total: int) -> Verdict:
    """Return the verdict for the experts of a mixture to which no token has been routed."""
    return _zeros(
        f"In {names}, up to {len(experts)} of {total} experts ({ranges(experts)}) have had a "
        "gradient of zeros at every step so far: no token was sent to them.",
        "Check the router's scores and bias, or add a loss that balances the load.",
        "experts",
    )
