"""backward goes through a part of the graph that an earlier pass has freed."""

from __future__ import annotations

from gradwalk._causes.rules.in_place import HOW_TO_GET_LINES, carried_from
from gradwalk._causes.verdict import Verdict, label, node_label, places, site_of
from gradwalk._evidence.faults import Fault, Reuse
from gradwalk._report.finding import Cause

_DETACH = "detach it when each step ends, as in `state = state.detach()`"
_UNSEEN = "A tensor from before the trace", "the line that makes it"
_COMPUTED_ONCE = (
    "If it is meant as a constant, as fixed features, a target or an old policy's values are, put "
    ".detach() on it. If it should learn, move {} into the loop, or into forward() or the "
    "closure, so that it runs before each backward()."
)
_IN_CONSTRUCTOR = (
    "If it should learn, keep the Parameter itself as an attribute, and compute this from it in "
    "forward(). If it is meant as a constant, put .detach() on it."
)
_IN_CACHE = (
    "If it should learn, compute it at every call, and cache it only if it does not require grad. "
    "If it is meant as a constant, put .detach() on what is cached."
)


def freed(fault: Fault) -> Verdict:
    name = label(fault.op) if fault.op else node_label(fault.obstacle.node.name)
    reuse = fault.reuse
    if reuse is None:
        return without_history(name)
    variant, reason, fix = _told_apart(reuse)
    if variant == "carried" and len({op.site.nearest for op in fault.carried}) > 1:
        fix += f" Do so for all that is carried over: what is made{carried_from(fault)}."
    if reuse.kept_in and variant in ("carried", "outside-loop", "later-step"):
        reason += f" It is kept in {' and '.join(f'`{name}`' for name in reuse.kept_in)}."
    involved = places(saved=site_of(fault.op), freed=reuse.earlier_pass, reused=site_of(reuse.used))
    cause, site = Cause.FREED_GRAPH, site_of(reuse.made)
    return Verdict(cause, reason, fix, site, name, "unknown", variant, places=involved, raises=True)


def _told_apart(reuse: Reuse) -> tuple[str, str, str]:
    facts = reuse.facts
    it, line = ("The result of this line", "this line") if reuse.made else _UNSEEN
    made = site_of(reuse.made).nearest
    is_in_constructor = made is not None and made.function.endswith("__init__")
    once = _IN_CONSTRUCTOR if is_in_constructor else _COMPUTED_ONCE.format(line)
    if reuse.kept_in and all("." in name for name in reuse.kept_in) and not is_in_constructor:
        once = _IN_CACHE
    gone = "An earlier backward pass has freed the graph behind it."
    if not reuse.earlier_pass.called("backward") and not facts.weights_changed:
        return (
            "grad-first",
            f"{it} is differentiated twice, and the first call frees its graph.",
            "Pass retain_graph=True to each call of autograd.grad on it, or create_graph=True if "
            "the gradient goes into the loss.",
        )
    if facts.made_again:
        return (
            "carried",
            f"{it} is carried over from one step to the next. {gone}",
            f"If it is a state, {_DETACH}. If it goes into a sum or a list of losses, start that "
            "afresh after each backward().",
        )
    if facts.used_before:
        reason = f"{it} is computed once, and used at every step. {gone}"
        joined = "" if facts.weights_changed else " Or add up the losses, and call backward() once."
        return "outside-loop", reason, once + joined
    if reuse.used is None and not facts.is_root:
        reason = f"{it} is used again at a later step. {gone}"
        return (
            "later-step",
            reason,
            f"If it is a state that is carried over, {_DETACH}. {once}",
        )
    if facts.is_root:
        reason = f"{it} is a loss, and backward is called on it twice."
        if facts.weights_changed:
            return "same-loss-later", reason, "Compute the loss again after each step()."
        return "same-loss", reason, "Call backward() on it once: one pass fills every .grad."
    reason = f"{it} goes into two losses, each with its own backward(). {gone}"
    if facts.weights_changed:
        return (
            "two-updates",
            reason,
            f"If the first loss is not meant to train what comes before {line}, as a critic's "
            "is not, give that loss a .detach() of it. Otherwise compute it again after the "
            "step().",
        )
    return (
        "two-losses",
        reason,
        "Add the losses, and call backward() once. If they must stay apart, give retain_graph=True "
        "to all but the last.",
    )


def without_history(name: str | None = None) -> Verdict:
    saved = f"what {name} saved" if name else "part of the graph"
    return Verdict(
        Cause.FREED_GRAPH,
        f"An earlier backward pass has freed {saved}, and this one needs it again.",
        "Detach a state that is carried between steps; move into the loop what is computed once "
        f"before it; add up losses that share a forward pass. {HOW_TO_GET_LINES}",
        op=name,
        status="unknown",
        variant="untraced",
        raises=True,
    )
