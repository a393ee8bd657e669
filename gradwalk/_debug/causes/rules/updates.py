"""Verdicts on a gradient that arrives but is not applied, or is applied wrongly.

The weight stays as it is, its replicas drift apart, or the step uses the wrong gradient.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.report.finding import Cause, Rule


def _unapplied(variant: str, reason: str, fix: str, step: int | None = None) -> Verdict:
    cause = Cause.NOT_IN_OPTIMIZER
    return Verdict(cause, reason, fix, status="reachable", variant=variant, step=step)


def not_held(step: int | None = None) -> Verdict:
    """Return the verdict for a weight that gets a gradient, and that no optimizer holds."""
    return _unapplied(
        Rule.NOT_HELD,
        "A gradient arrives, but no optimizer applies it.",
        "Give it to the optimizer, building that after the last change to the model. If it is "
        "not meant to train, freeze it.",
        step,
    )


def dropped_by_new_optimizer(step: int | None) -> Verdict:
    """Return the verdict for a weight that is missing from the optimizer that replaced its own."""
    return _unapplied(
        "dropped",
        "A gradient arrives, but the optimizer that took over from its first one does not hold it.",
        "Give it to the new optimizer too. A generator or filter() of parameters is used up by "
        "the first optimizer, so make it a list. If it is no longer meant to train, freeze it.",
        step,
    )


def never_stepped() -> Verdict:
    """Return the verdict for a weight whose optimizer never takes a step."""
    return _unapplied(
        "never-stepped",
        "A gradient arrives and the weight stands still, since its optimizer never takes a step.",
        "Call optimizer.step() after backward(). A scheduler's step() only changes the rate.",
    )


def no_longer_stepped(step: int, passes: int) -> Verdict:
    """Return the verdict for a weight whose optimizer has not stepped for `passes` passes."""
    return _unapplied(
        "no-longer-stepped",
        f"A gradient has arrived in the last {passes:,} backward passes, and its optimizer has "
        "taken no step after any of them.",
        "Go on calling optimizer.step() after backward(). If it is no longer meant to train, "
        "freeze it.",
        step,
    )


def cleared_before_step(site: Site) -> Verdict:
    """Return the verdict for a .grad that is cleared between backward() and step()."""
    verdict = _unapplied(
        "cleared",
        "A gradient arrived in its .grad, and by the step was gone again.",
        "Call zero_grad() before backward(), not between that and step().",
    )
    return dataclasses.replace(verdict, site=site, so_far=True)


def outside_tensor(described: str) -> str:
    """Return a note on a tensor that the loss reaches, and that no optimizer holds."""
    return (
        f"The loss also reaches a {described} that no optimizer holds. "
        "That is right for an input, and wrong for a weight."
    )


def outside_models(names: Iterable[str]) -> str:
    """Return a note on the models that the loss reaches, and that no optimizer holds."""
    return (
        f"Not counted: {', '.join(names)}, which the loss reaches and no optimizer holds. Give "
        "that to an optimizer if it is meant to train, and freeze it if not."
    )


def left_out() -> Verdict:
    """Return the verdict for a weight that is left out of the `inputs` of every backward pass."""
    return Verdict(
        Cause.LEFT_OUT,
        "Its optimizer stepped, but no backward pass had it among its `inputs`.",
        "Add it to `inputs`, or leave that argument out. If it is not meant to train, freeze it.",
    )


def made_plain(cast: Site) -> Verdict:
    """Return the verdict for a Parameter that a cast or a move has turned into a plain tensor."""
    verdict = _unapplied(
        "made-plain",
        "This line casts or moves a Parameter, and the result is a plain tensor. The model keeps "
        "that, so model.parameters() leaves the weight out, and no optimizer applies its gradient.",
        "Cast or move the data first, and wrap it last: `nn.Parameter(data.to(...))`.",
    )
    return dataclasses.replace(verdict, site=cast)


def unregistered() -> Verdict:
    """Return the verdict for a weight that its model has not registered as a parameter."""
    return _unapplied(
        "unregistered",
        "A gradient arrives, but no optimizer applies it. The model has not registered it, so "
        "model.parameters() leaves it out.",
        "Keep layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter with no "
        ".to() after it; or pass it to the optimizer yourself. If it is not meant to train, "
        "freeze it.",
    )


# These are notes, not failures. Each says why a weight may be right not to have moved.
HELD_STILL = "It stands still, since its parameter group has a learning rate of 0."
WARMING_UP = "It has not moved so far, while the learning rate is still rising."
TOO_SMALL = "It has not moved: its gradient is too small to change it, as before a norm."
MAY_BE_ROUNDED = (
    "It has not moved so far. In 16 bits, small updates show only once they have added up in a "
    "master copy, or in the optimizer's state."
)


def _still(variant: str, reason: str, fix: str, site: Site | None = None) -> Verdict:
    """Return a verdict on a weight that does not move. `site` is the call of step(), if known."""
    op = "step()" if site else None
    return Verdict(Cause.NO_UPDATE, reason, fix, site or Site(), op, "reachable", variant)


def rate_is_zero(step: Site) -> Verdict:
    """Return the verdict for a learning rate that was 0 at every step."""
    return _still(
        "rate",
        "The learning rate was 0 at every step, so the weights stand still.",
        "Give the optimizer a rate above 0. In a schedule, scale the first rate, and not the "
        "current one: once that is 0, it stays 0.",
        step,
    )


def rate_has_vanished(step: Site, steps: int, total: int) -> Verdict:
    """Return the verdict for a learning rate that has been about 0 for the last `steps` steps."""
    return _still(
        "late-rate",
        f"The learning rate has been 0, or next to it, for the last {steps:,} of {total:,} steps, "
        "so the weights stand still.",
        "Make the schedule as long as the run. If it counts epochs, step it once for each epoch, "
        "and not for each batch.",
        step,
    )


def rate_is_negative(step: Site) -> Verdict:
    """Return the warning for a step that is taken at a negative learning rate."""
    return Verdict(
        Cause.NEGATIVE_RATE,
        "This step is taken at a learning rate below zero, so it climbs the loss.",
        "Stop the schedule at zero, as in `max(0.0, 1 - step / total)`, or make it as long as the "
        "run. To maximise, pass maximize=True.",
        step,
        "step()",
    )


def rounded_away(step: Site, is_half: bool) -> Verdict:
    """Return the verdict for updates that are too small to change the weight in its dtype."""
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
    """Return the verdict for a weight that does not move, though its gradient is large enough."""
    return _still(
        "unchanged",
        "This step is given a gradient that is large enough, yet at the next forward pass the "
        "weight is as it was.",
        "Make step() write every parameter of every group, in place, and look for code that puts "
        "the old values back.",
        step,
    )


def left_out_by_hand() -> Verdict:
    """Return the verdict for a weight that an update without an optimizer leaves out."""
    return _still(
        "by-hand",
        "The program updates other weights of its model by hand, and this one stays as it is.",
        "Update it too, in place and under no_grad(). If it is not meant to train, freeze it.",
    )


def not_copied_back(step: Site) -> Verdict:
    """Return the verdict for a weight that never gets the new values of its master copy."""
    return _still(
        "masters",
        "This step moves its master copy, and the model's own weight never gets the new values.",
        "Copy each master back after the step: `parameter.data.copy_(master)`.",
        step,
    )


def not_given_to_master() -> Verdict:
    """Return the verdict for a weight whose gradient is never handed to its master copy."""
    return _still(
        "master-grad",
        "The optimizer holds a master copy of it, whose .grad is empty at the step.",
        "Hand the gradient over before the step: `master.grad = parameter.grad.float()`.",
    )


def never_reduced() -> Verdict:
    """Return the verdict for a sharded weight whose gradient never reaches its shard."""
    return _still(
        "never-reduced",
        "A gradient arrives at the gathered weight, and is never reduced: the share that the "
        "optimizer holds has no .grad at the step.",
        "Turn gradient sync on for the last micro-batch, with set_requires_gradient_sync(True) or "
        "outside no_sync(), and call zero_grad() before backward().",
    )


def stale(names: str, step: Site) -> Verdict:
    """Return the verdict for a step that applies old gradients again, since none were cleared."""
    return Verdict(
        Cause.STALE_GRADIENT,
        f"This step applies again what the last one applied, since nothing cleared .grad in "
        f"between, and backward() adds to it: {names}.",
        "Call optimizer.zero_grad() once for each step, before its first backward().",
        step,
        "step()",
    )


_DIFFER = "The replicas on different ranks should be equal, and differ."


def _diverged(variant: str, why: str, fix: str, site: Site) -> Verdict:
    return Verdict(Cause.RANKS_DIVERGED, f"{_DIFFER} {why}", fix, site, None, "reachable", variant)


def around_ddp(call: Site) -> Verdict:
    """Return the verdict for a call of the module inside DDP, which bypasses the wrapper."""
    why = "This line calls the module inside DDP, so no gradient is averaged."
    fix = "Call the DDP wrapper itself, and move any other method's work into forward()."
    return _diverged("around-ddp", why, fix, call)


def never_synced(no_sync: Site) -> Verdict:
    """Return the verdict for a step whose last forward pass ran under no_sync()."""
    why = "The step's last forward pass ran under this no_sync(), so no gradient is averaged."
    fix = "Run the last micro-batch of each step, forward and backward, outside no_sync()."
    return _diverged("no-sync", why, fix, no_sync)


def thawed_after_ddp() -> Verdict:
    """Return the verdict for weights that were unfrozen after DDP was built."""
    why = "DDP averages only what was trainable when it was built, and these were unfrozen later."
    fix = (
        "Leave them trainable when DDP is built, and hold them still with a rate of 0 until their "
        "turn comes. Or build DDP again after unfreezing."
    )
    return _diverged("thawed", why, fix, Site())


def partial_sum_applied(step: Site) -> Verdict:
    """Return the verdict for a step that applies a DTensor's partial gradient unreduced."""
    why = "Their gradient is a partial sum, and this step applies each rank's part by itself."
    fix = "Add the parts up first: `grad.redistribute(placements=weight.placements)`."
    return _diverged("partial", why, fix, step)


def stepped_apart(step: Site, are_dtensors: bool) -> Verdict:
    """Return the verdict for replicas that a step moved apart, with no more specific cause."""
    why = "They should have had the same gradient, and this step moved them apart."
    fix = (
        "Clip, scale and clear their gradients alike on every rank, and give each the same rate "
        "and optimizer state."
    )
    if are_dtensors:
        fix = (
            "Declare as Shard each DTensor that differs between ranks, such as a batch. One that "
            f"is declared as Replicate gets no all-reduce. {fix}"
        )
    return _diverged("step", why, fix, step)


def clipped_with_scale(clip: Site, scale: float) -> Verdict:
    """Return the warning for gradients that are clipped before the GradScaler unscales them."""
    return Verdict(
        Cause.WRONG_CLIPPING,
        "This line clips gradients that still carry the loss scale. The scaler then divides what "
        f"is left by {scale:,.0f}, so the step gets next to nothing.",
        "Call scaler.unscale_(optimizer) before this line.",
        clip,
        variant="scaled",
    )


def clipped_by_own_norm(clip: Site, is_stage: bool) -> Verdict:
    """Return the warning for a pipeline stage or an FSDP shard that is clipped by its own norm."""
    fix = (
        "Call the FSDP wrapper's own model.clip_grad_norm_(), which takes the norm over all ranks."
    )
    if is_stage:
        fix = (
            "Take torch.nn.utils.get_total_norm() of the gradients, all-reduce its square over the "
            "stages, and give the root of that to clip_grads_with_norm_()."
        )
    reason = (
        "This line clips each rank's part of the model by a norm that is only its own, so the "
        "parts are scaled by different factors."
    )
    return Verdict(Cause.WRONG_CLIPPING, reason, fix, clip, variant="shards")


def lost_tie(names: Sequence[str], parted_at: Site) -> Verdict:
    """Return the warning for tied weights that have become separate Parameters."""
    return Verdict(
        Cause.LOST_TIE,
        f"{' and '.join(names)} were one Parameter. Since this line they are two, and each trains "
        "by itself.",
        "Tie them again after this line, and before the optimizer is built, as a Hugging Face "
        "model's tie_weights() does. If they are meant to part, end this line with "
        "`# gradwalk: ignore`.",
        parted_at,
    )


CHANGED_BY_HAND = "It gets no gradient, and the program changes it by other means."
