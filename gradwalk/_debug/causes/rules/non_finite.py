"""Verdicts on a loss or a gradient that is NaN or Inf."""

import dataclasses
import re

from gradwalk._debug.causes.rules import zeros
from gradwalk._debug.causes.verdict import (
    Places,
    Verdict,
    at,
    label,
    node_label,
    places,
    with_callers,
)
from gradwalk._debug.evidence.finite import Holds, Origin
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.load import C

# Patterns for the ops that fill in a constant, the ops that normalise a row, and the nodes that
# select some elements.
_FILLS = r"masked_fill|full|new_full|full_like|fill|index_fill|where|lift_fresh|scalar_tensor"
_NORMALISES = r"softmax|attention|cross_entropy|logsumexp"
_SELECTS = r"Where|MaskedFill|MaskedSelect|Index|NanToNum|Nansum"
#: The nodes of pow() that differentiate by the exponent, each with the position of that argument.
_BY_EXPONENT = (("PowBackward1", 1), ("PowBackward2", 0))
_OVERFLOW = (
    "If training has diverged, lower the learning rate or scale the data. If it runs in float16, "
    "use bfloat16 or float32 for this op."
)

#: For each pattern of op names: why it makes NaN of finite values, why it makes Inf, and the fix.
_FORWARD = {
    "log(2|10|1p)?|xlogy": (
        "it was given a negative number",
        "it was given zero",
        "Find why its argument is not positive. If that is only rounding, use "
        "`torch.log(x.clamp_min(1e-12))`; for a probability, use log_softmax or logsigmoid.",
    ),
    "sqrt|rsqrt": (
        "it was given a negative number",
        "it was given zero",
        "Keep its argument above zero, as in `x.clamp_min(1e-12).sqrt()`.",
    ),
    "pow": (
        "a negative number has no fractional power",
        "zero has no negative power, or the result is too large for its type",
        "Keep the base above zero, as in `x.clamp_min(1e-12) ** p`.",
    ),
    "div|true_divide|reciprocal": (
        "it divides zero by zero",
        "it divides by zero, or by nearly that",
        "Keep the divisor away from zero, as in `a / (b + 1e-8)` or `total / count.clamp_min(1)`.",
    ),
    "exp|expm1|exp2|cosh|sinh": (
        "",
        "the result is too large for its type",
        "Subtract the maximum first, or use softmax, logsumexp or softplus, which do. Otherwise "
        "bound its argument, as in `x.clamp_max(10).exp()`.",
    ),
    "acos|asin|atanh|arccos|arcsin|arctanh|erfinv": (
        "its argument is outside [-1, 1]",
        "its argument is 1 or -1",
        "Keep it inside, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    ),
    "mean|nanmean|mse_loss|l1_loss|smooth_l1_loss|cross_entropy_loss|nll_loss(_nd)?": (
        "it averages over no elements, as when a mask selects none or every target is ignored",
        "",
        "Take the sum, and divide it by `max(count, 1)`.",
    ),
    "std|var|std_mean|var_mean": (
        "it was given fewer than two elements",
        "",
        "Pass correction=0, or leave out batches of one.",
    ),
    "kl_div": (
        "its target has negative values",
        "",
        "Give it probabilities as the target, or pass log_target=True.",
    ),
    "ctc_loss": (
        "",
        "a target is too long for its input",
        "Leave out such samples, or pass zero_infinity=True.",
    ),
    "to|to_copy|type_as|copy": (
        "",
        "a value is too large for the new type",
        "Stay in float32, use bfloat16, or clamp to torch.finfo(dtype).max first.",
    ),
}

#: For each pattern of op names: where its derivative is not finite, and the fix.
_BACKWARD = {
    "sqrt|rsqrt": ("at 0", "Keep its argument above zero, as in `(x + 1e-12).sqrt()`."),
    "pow": (
        "at 0, for a power below 1,",
        "Keep the base above zero, as in `(x + 1e-8) ** p`.",
    ),
    "acos|asin|atanh|arccos|arcsin|arctanh": (
        "at 1 and -1",
        "Stay short of those, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    ),
    "acosh|arccosh": ("at 1", "Stay above that, as in `x.clamp_min(1 + 1e-6)`."),
    "atan2|arctan2|angle": ("at (0, 0)", "Add a small number, such as 1e-7, to both arguments."),
    "log(2|10|1p)?|div|reciprocal": (
        "next to 0",
        "Keep the argument away from zero, as in `x.clamp_min(1e-8)`.",
    ),
    "(linalg_)?(svd|eigh?|pinv)|svd_lowrank|pca_lowrank": (
        "where two eigenvalues or singular values are equal",
        "Add a little noise to the matrix, or use svdvals or eigvalsh if you need no vectors.",
    ),
}


def _verdict(reason: str, fix: str, site: Site, op: str | None, more: Places = ()) -> Verdict:
    return Verdict(Cause.NON_FINITE, reason, fix, site, op, "reachable", op or "", places=more)


def _word(holds: Holds) -> str:
    """Return "NaN", "Inf" or "-Inf": the first of these that is among the flags."""
    if holds & Holds.NAN:
        return "NaN"
    return "Inf" if holds & Holds.PLUS_INF else "-Inf"


def _plain(name: str) -> str:
    """Return an op's name without its parentheses and outer underscores."""
    return name.removesuffix("()").strip("_")


def from_origin(origin: Origin) -> Verdict:
    """Return the verdict for the place at which the first NaN or Inf that matters was made."""
    op, maker = origin.op, origin.nan_maker
    is_normalised = maker and re.search(_NORMALISES, maker.name)
    is_masked = is_normalised and origin.nan_maker_got == Holds.MINUS_INF
    if origin.is_ambiguous and not is_masked:
        return _ambiguous(origin, op) if op else in_grad_alone()
    if origin.is_in_derivative:
        return _in_derivative(origin)
    if op is None or not origin.is_exact:
        return _unlocated(origin)
    if maker and is_masked:
        return _every_key_masked(maker, op)
    if maker and re.fullmatch(_FILLS, _plain(op.name)) and op.name != "lift_fresh":
        return _mask_in_arithmetic(maker, op)
    verdict = _in_data(origin, op) if is_from_outside(op) else _in_forward(origin, op)
    if maker and maker.site.place != verdict.site.place:
        verdict = verdict.noting(f"It turns into NaN in {label(maker)}{at(maker.site)}.")
    if origin.is_in_loss:
        return verdict
    consumer = origin.gradient.consumer if origin.gradient else None
    if consumer and zeros.SATURATES.match(consumer.name):
        return verdict.noting(
            f"The loss is finite, since {node_label(consumer.name)} flattens that value, but "
            "backward multiplies it by a zero gradient, which makes NaN."
        )
    return _though_dropped(verdict)


def is_from_outside(op: Op) -> bool:
    """Return whether the op only brings in values that were computed outside the trace."""
    return op.kind != C.OpKind.CALL and not op.computes and op.kind != C.OpKind.BLANK


def _in_forward(origin: Origin, op: Op) -> Verdict:
    """Return the verdict for an op that makes NaN or Inf in the forward pass."""
    name, made = label(op), _word(origin.made)
    if op.kind == C.OpKind.BLANK:
        reason = f"{name} gives memory that nothing has written, and that holds {made}."
        fix = "Fill all of it before it is used, or make it with zeros()."
        return _verdict(reason, fix, op.site, name)
    if re.fullmatch(_FILLS, _plain(op.name)) and origin.made & Holds.NAN and origin.use:
        reason = (
            "This line computes with NaN that was filled in on purpose. A mask that comes later is "
            "too late, since 0 times NaN is NaN."
        )
        fix = "Take the NaN out before this line, with nan_to_num(), or select with the mask first."
        use = origin.use
        return with_callers(_verdict(reason, fix, use.site, label(use), places(masked=op.site)))
    if re.fullmatch(_FILLS, _plain(op.name)):
        reason = f"{name} writes {made} here, and no later op leaves those places out."
        fix = "Fill with a finite number, such as -1e4, or keep those places out of the loss."
        return _verdict(reason, fix, op.site, name)
    for pattern, (why_nan, why_inf, fix) in _FORWARD.items():
        why = why_nan if origin.made & Holds.NAN else why_inf
        if why and re.fullmatch(pattern, _plain(op.name)):
            return _verdict(f"{name} makes {made} here, since {why}.", fix, op.site, name)
    if origin.made & Holds.NAN:
        reason = f"{name} makes NaN here, of values that are all finite."
        fix = "Check that its arguments are in its domain, and that none of them is empty or huge."
        return _verdict(reason, fix, op.site, name)
    reason = f"{name} makes {made} here, of finite values: the result is too large for its type."
    return _verdict(reason, _OVERFLOW, op.site, name)


def _in_data(origin: Origin, op: Op) -> Verdict:
    """Return the verdict for a tensor that already held NaN or Inf when the trace first saw it."""
    use = op if op.site.place else origin.use
    reason = (
        f"A tensor that this line is given already holds {_word(origin.made)}. It was made from "
        "data outside torch, or earlier than the trace reaches back."
    )
    fix = "Clean the data where it is loaded: drop those samples, or use torch.nan_to_num()."
    return _verdict(reason, fix, use.site if use else Site(), "input")


def _though_dropped(verdict: Verdict) -> Verdict:
    """Extend a verdict, for a NaN or Inf that is masked out of the loss but not out of backward."""
    return dataclasses.replace(
        verdict,
        reason=f"{verdict.reason} The loss is finite, since a where(), a mask or an index drops "
        "those places, but backward still multiplies by them, and 0 times NaN or Inf is NaN.",
        fix="Mask before the computation, and not only after it: `x = torch.where(keep, x, 1.0)`. "
        f"{verdict.fix}",
    )


def _every_key_masked(op: Op, mask: Op) -> Verdict:
    """Return the verdict for a softmax, or its like, over a row that is -Inf throughout."""
    return _verdict(
        f"{label(op)} is given a row that is -Inf throughout, as when every key is masked for a "
        "padded query, and that makes NaN.",
        "Mask with a large finite number, such as torch.finfo(dtype).min / 2, or leave one key "
        "unmasked in each row.",
        op.site,
        label(op),
        places(masked=mask.site),
    )


def _mask_in_arithmetic(op: Op, mask: Op) -> Verdict:
    """Return the verdict for an op that makes NaN of an infinity which `mask` filled in."""
    return _verdict(
        f"{label(op)} makes NaN of an infinity that was filled in on purpose, as in 0 * -Inf or "
        "Inf - Inf.",
        "Mask with a large finite number, such as -1e4, or set those places to zero with "
        "masked_fill before this line.",
        op.site,
        label(op),
        places(masked=mask.site),
    )


def _in_derivative(origin: Origin) -> Verdict:
    """Return the verdict for a NaN or Inf that is first made in the backward pass."""
    op, gradient = origin.op, origin.gradient
    site = op.site if op else Site()
    node_name = node_label(gradient.node.name) if gradient else ""
    name = label(op) if op else node_name
    made = _word(origin.made).lstrip("-")
    if gradient and gradient.by_hook:
        reason = f"A hook on the result of {name} is given a finite gradient, and returns {made}."
        return _verdict(reason, "Look for a division by zero in that hook.", site, name)
    role = gradient.node.role if gradient else None
    if role in (C.FunctionRole.COMPILED, C.FunctionRole.REENTRANT):
        is_compiled = role == C.FunctionRole.COMPILED
        inside = "this compiled region" if is_compiled else "this reentrant checkpoint"
        remedy = "with TORCHDYNAMO_DISABLE=1" if is_compiled else "with use_reentrant=False"
        reason = f"A gradient turns to {made} inside {inside}."
        return _verdict(reason, f"To get the op, run it once {remedy}.", site, name)
    inner = origin.use  # an op that a custom backward ran
    if inner and role is not None and inner.site.place != site.place:
        reason = f"In the backward of {name}, {label(inner)} makes NaN or Inf of finite values."
        fixes = (fix for ops, (*_, fix) in _FORWARD.items() if re.fullmatch(ops, inner.name))
        fix = next(fixes, _OVERFLOW)
        return _verdict(reason, fix, inner.site, label(inner), places(seen=site))
    if gradient and (gradient.node.name, gradient.argument) in _BY_EXPONENT:
        reason = (
            f"The result of {name} is finite, but its derivative by the exponent is not: that "
            "takes the logarithm of the base, which is negative here."
        )
        return _verdict(
            reason, "Take the power of `base.abs()`, and put the sign back.", site, name
        )
    for pattern, (where, fix) in _BACKWARD.items():
        if any(re.fullmatch(pattern, _plain(each)) for each in (name, node_name)):
            reason = f"The result of {name} is finite, but its derivative {where} is not."
            if gradient and gradient.consumer and re.match(_SELECTS, gradient.consumer.name):
                reason += (
                    " Dropping those places afterwards does not help: backward multiplies their "
                    "zero gradient by that derivative, which makes NaN."
                )
            return _verdict(reason, fix, site, name)
    reason = f"The backward of {name} is given a finite gradient, and makes {made} of it."
    if role is not None:
        fix = "Look for a division by zero or an overflow in that backward."
    elif gradient and gradient.is_half:
        reason += " In float16, all above 65,504 is Inf."
        fix = "Use bfloat16, or let a GradScaler take the step: `scaler.step(optimizer)`."
    else:
        fix = "Keep its arguments away from where its derivative is infinite, or lower the rate."
    return _verdict(reason, fix, site, name)


def _ambiguous(origin: Origin, op: Op) -> Verdict:
    """Return the verdict for an overflow in one of several ops that were not checked singly."""
    what = "A gradient overflows in backward" if origin.is_in_derivative else "A value overflows"
    reason = (
        f"{what}, in one of the sums and products that lead up to {label(op)}. In a steady loop on "
        "a GPU, those are not checked one by one."
    )
    return _verdict(reason, _OVERFLOW, Site(), label(op), places(seen=op.site))


def _unlocated(origin: Origin) -> Verdict:
    """Return the verdict for a NaN or Inf from the forward pass whose exact op is unknown."""
    made, op = _word(origin.made), origin.op
    if op and (origin.gradient is None or origin.use):
        return _verdict(
            f"{made} is made on the way to the result of {label(op)}, in code whose values cannot "
            "be checked, such as a compiled region.",
            "To get the op, run it once with TORCHDYNAMO_DISABLE=1, and on plain tensors.",
            Site(),
            None,
            places(seen=op.site),
        )
    node = node_label(origin.gradient.node.name) if origin.gradient else None
    name = label(op) if op else node
    reason = f"The output is {made}."
    if name:
        reason = (
            f"{name} was given or made a NaN or Inf in the forward pass, which spoils its gradient."
        )
    fix = "To get the op that made it, give audit() a function that runs the forward pass."
    return _verdict(reason, fix, Site(), name, places(seen=op.site if op else Site()))


def in_grad_alone() -> Verdict:
    """Return the verdict for a .grad with NaN or Inf that no node was seen to make."""
    return _verdict(
        "A .grad holds NaN or Inf, though no node of the graph was seen to make one.",
        "Look at gradient hooks and at the other ranks. Inside a reentrant checkpoint or under "
        "compiled autograd, run once without that to get the op.",
        Site(),
        None,
    )


def in_weights(names: str, step: Site | None, is_half: bool) -> Verdict:
    """Return the verdict for weights that hold NaN or Inf.

    `step` is the optimizer's step that came before, if the gradients for it were finite.
    """
    if step is None:
        reason = f"These weights hold NaN or Inf before the forward pass: {names}."
        fix = (
            "Initialise them, as torch.empty() does not, and check the checkpoint that is loaded "
            "and any update by hand."
        )
        return _verdict(reason, fix, Site(), "weights")
    fix = (
        "Check the learning rate, and what changes .grad before the step, such as a hook or a "
        "division by its norm. Check also any other code that writes to the weights."
    )
    if is_half:
        fix = (
            "Keep the weights in float32 and use autocast, or use bfloat16: in float16, Adam's eps "
            "of 1e-8 is zero."
        )
    reason = f"backward made no NaN or Inf, but after this step these weights hold some: {names}."
    return _verdict(reason, fix, step, "step()")


_TRACE_ALL = "To get the line, trace every step, with `--steps all` or steps=None."


def by_traced_twin(op: Op, is_in_loss: bool) -> Verdict:
    """Return the verdict for an untraced step, with a line borrowed from a step that was traced.

    `op` made the corresponding node in the traced step.
    """
    origin = Origin(Holds.NAN, op, is_in_loss, is_in_derivative=not is_in_loss)
    verdict = from_origin(origin)
    reason = verdict.reason.replace("NaN", "NaN or Inf", 1)
    return dataclasses.replace(verdict, reason=reason).noting(
        "That step was not traced, so this line is from an earlier step with the same graph."
    )


def in_untraced_step(is_in_loss: bool, is_in_data: bool, near: str, seen: Op | None) -> Verdict:
    """Return the verdict for an untraced step, when the op that made the NaN or Inf is unknown.

    `near` is text on the weights that it reaches, or that were used just before it.
    """
    reason = "The loss is NaN or Inf, in a step that was not traced."
    if not is_in_loss:
        reason = "The loss is finite, and backward makes NaN or Inf, in a step that was not traced."
    if is_in_data:
        reason += " It comes from a tensor that has no graph, such as the data."
    more = places(seen=seen.site) if seen else ()
    return _verdict(f"{reason} {near}".strip(), _TRACE_ALL, Site(), None, more)


def in_dropped_loss(verdict: Verdict) -> Verdict:
    """Add a note that backward was never called on the loss."""
    return verdict.noting("No backward pass was run on the result.")


def never_applied(verdict: Verdict, passes: int) -> Verdict:
    """Add a note that the optimizer's step was skipped, for `passes` backward passes."""
    if passes == 1:
        since = "The optimizer's step was skipped"
    else:
        since = f"In {passes:,} passes since, each step was skipped"
    return verdict.noting(
        f"{since}, as a GradScaler does after a NaN or Inf, so nothing is learnt."
    )
