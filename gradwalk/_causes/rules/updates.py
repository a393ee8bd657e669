"""A gradient arrives and is meant to be applied, yet the weight's values stay as they are."""

from __future__ import annotations

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.trace import Site
from gradwalk._report.finding import Cause

HELD_STILL = "It stands still, since its parameter group has a learning rate of 0."
WARMING_UP = "It has not moved so far, while the learning rate is still rising."
TOO_SMALL = "It has not moved: its gradient is too small to change it, as before a norm."
MAY_BE_ROUNDED = (
    "It has not moved so far. In 16 bits, small updates show only once they have added up in a "
    "master copy, or in the optimizer's state."
)


def _still(variant: str, reason: str, fix: str, site: Site | None = None) -> Verdict:
    op = site and "step()"
    return Verdict(Cause.NO_UPDATE, reason, fix, site or Site(), op, "reachable", variant)


def rate_is_zero(step: Site) -> Verdict:
    return _still(
        "rate",
        "The learning rate was 0 at each step that was looked at, so the weights stand still.",
        "Give the optimizer a rate above 0. In a schedule, scale the first rate, and not the "
        "current one: once that is 0, it stays 0.",
        step,
    )


def rounded_away(step: Site, is_half: bool) -> Verdict:
    if not is_half:
        reason = "Each update is too small to change the weight's value, and no weight moves."
        return _still("small", reason, "Raise the learning rate, or scale the loss up.", step)
    return _still(
        "rounded",
        "The weight has 16 bits, and each update is below half the gap to the next value of that "
        "type. So it is rounded away, and the weight stays as it is.",
        "Keep the weights in float32, and run the forward pass under torch.autocast. Or step "
        "master copies in float32.",
        step,
    )


def left_unchanged(step: Site) -> Verdict:
    return _still(
        "unchanged",
        "This step is given a gradient that is large enough, yet at the next forward pass the "
        "weight is as it was.",
        "Make step() write every parameter of every group, in place, and look for code that puts "
        "the old values back.",
        step,
    )


def left_out_by_hand() -> Verdict:
    return _still(
        "by-hand",
        "The program updates other weights of its model by hand, and this one stays as it is.",
        "Update it too, in place and under no_grad(). If it is not meant to train, freeze it.",
    )


def not_copied_back(step: Site) -> Verdict:
    return _still(
        "masters",
        "This step moves its master copy, and the model's own weight never gets the new values.",
        "Copy each master back after the step: `parameter.data.copy_(master)`.",
        step,
    )


def not_given_to_master() -> Verdict:
    return _still(
        "master-grad",
        "The optimizer holds a master copy of it, whose .grad is empty at the step.",
        "Hand the gradient over before the step: `master.grad = parameter.grad.float()`.",
    )


def never_reduced() -> Verdict:
    return _still(
        "never-reduced",
        "A gradient arrives at the gathered weight, and is never reduced: the share that the "
        "optimizer holds has no .grad at the step.",
        "Turn gradient sync on for the last micro-batch, with set_requires_gradient_sync(True) or "
        "outside no_sync(), and call zero_grad() before backward().",
    )


def stale(names: str, step: Site) -> Verdict:
    return Verdict(
        Cause.STALE_GRADIENT,
        f"This step applies again what the last one applied, since nothing cleared .grad in "
        f"between, and backward() adds to it: {names}.",
        "Call optimizer.zero_grad() once for each step, before its first backward().",
        step,
        "step()",
    )
