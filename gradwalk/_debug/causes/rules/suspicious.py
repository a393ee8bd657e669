"""Verdicts on a loop that trains but seems mistaken, as when it keeps old graphs alive."""

import dataclasses
from collections.abc import Sequence

from gradwalk._debug.causes.verdict import Verdict, at, places
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause
from gradwalk._debug.report.names import counted, in_bytes


def kept(name: str, site: Site, is_container: bool, nodes: int, size: int, steps: int) -> Verdict:
    """Return the warning for a variable that keeps the graph of every earlier step alive.

    It has grown by `nodes` nodes and `size` bytes over `steps` steps.
    """
    growth = counted(nodes, "node")
    if size > 0:
        growth += f" and {in_bytes(size)} of tensors"
    if is_container:
        how = "collects tensors that still have their graphs"
        fix = "Store `tensor.detach()`, or `loss.item()` for a number."
    else:
        how = "is computed from itself and from a tensor that has a graph"
        fix = (
            "Put .detach() on the tensor that goes into it, and on its first value. For a number, "
            "use .item()."
        )
    period = "at each step." if steps == 1 else f"in {steps:,} steps."
    reason = (
        f"`{name}` {how}, so the graph of every earlier step stays alive. "
        f"It grows by {growth} {period}"
    )
    return Verdict(Cause.KEPT_GRAPH, reason, fix, site, variant=name)


def unused(name: str, site: Site, nodes: int, size: int) -> Verdict:
    """Return the warning for a variable that collects graphs which no backward pass uses.

    It held `nodes` nodes and `size` bytes when it was found.
    """
    held = counted(nodes, "node")
    if size:
        held += f" and {in_bytes(size)} of saved tensors"
    reason = (
        f"`{name}` keeps the graph of one forward pass after another, and no backward pass uses "
        f"them. It was found at {held}, and still growing."
    )
    fix = "Run this loop under `torch.no_grad()`, or put .detach() on what is kept."
    return Verdict(Cause.KEPT_GRAPH, reason, fix, site, variant=name)


def as_one(verdicts: Sequence[Verdict]) -> Verdict:
    """Join the verdicts on variables that keep parts of one graph. The variant has their names."""
    first, *others = verdicts
    if not others:
        return first
    listed = ", ".join(f"`{each.variant}`{at(each.site, quote=False)}" for each in others)
    names = "\n".join(each.variant for each in verdicts)
    return dataclasses.replace(first, fix=f"{first.fix} The same goes for {listed}.", variant=names)


#: The ops that make probabilities. This table and the next two map an op's name on the tape to
#: what the user calls it.
SQUASHES = {
    "softmax": "softmax",
    "special_softmax": "softmax",
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
}
_WANT_LOGITS = {
    "cross_entropy_loss": "cross_entropy",
    "binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "soft_margin_loss": "soft_margin_loss",
}
_WANT_LOGARITHMS = {"nll_loss_nd": "nll_loss", "kl_div": "kl_div", "ctc_loss": "ctc_loss"}
LOSSES = _WANT_LOGITS | _WANT_LOGARITHMS


def squashed_twice(squash: Op, loss: Op) -> Verdict:
    """Return the warning for probabilities passed to a loss that wants logits or logarithms."""
    name = SQUASHES[squash.name]
    if loss.name in _WANT_LOGITS:
        wants = "logits and squashes them itself"
        fix = f"Give the loss the values from before this {name}(). Keep that for predictions only."
    else:
        wants = "their logarithms"
        logarithm = "log_softmax" if name == "softmax" else "logsigmoid"
        fix = f"Give the loss the result of {logarithm}() in the place of this {name}()."
    reason = (
        f"The probabilities from {name}() are the input of {LOSSES[loss.name]}(), which wants "
        f"{wants}. A confident mistake then gets almost no gradient."
    )
    lines = places(loss=loss.site) if loss.site.place != squash.site.place else ()
    return Verdict(Cause.SQUASHED_TWICE, reason, fix, squash.site, variant=loss.name, places=lines)


def exploded(usual: float, last: float, first_to_rise: str) -> Verdict:
    """Return the verdict for a gradient whose norm has risen far, and has not come back."""
    first = f" It rose first in {first_to_rise}." if first_to_rise else ""
    return Verdict(
        Cause.EXPLODING_GRADIENT,
        f"The gradient's norm has risen from about {usual:.3g} to {last:.3g}, and neither it nor "
        f"the loss has come back.{first}",
        "Lower the learning rate, and clip with torch.nn.utils.clip_grad_norm_(). If a state or an "
        "activation can grow without bound, normalise it.",
    )


def left_in_eval(site: Site, module: str) -> Verdict:
    """Return the warning for a module that goes on training in eval mode."""
    return Verdict(
        Cause.LEFT_IN_EVAL,
        f"This line puts the {module} into eval mode, and it goes on training like that. Its "
        "dropout is off, and its batch norms use their old statistics.",
        "Call .train() on it once the validation is over. If that mode is meant, end this line "
        "with `# gradwalk: ignore`.",
        site,
        "eval()",
    )
