"""Verdicts on a tensor that backward needs, and that was changed in place or has been freed."""

import dataclasses

from gradwalk._debug.causes.verdict import Places, Verdict, at, label, node_label, places, site_of
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.faults import Fault, Reuse
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause, Place, Rule
from gradwalk._walk.load import C

_REORDER_FIX = (
    "Compute the failing loss after that {0}, or call its backward() before. If it is another "
    "optimizer's loss, give backward() inputs=, so that it adds nothing to these weights' .grad."
)


def modified(fault: Fault) -> Verdict:
    """Return the verdict for a tensor that was changed in place after a node had saved it."""
    obstacle, write = fault.obstacle, fault.write
    saver = label(fault.op) if fault.op else node_label(obstacle.node.name)
    line = write.site.nearest if write else None
    writing = source.writing_at(line, write.name) if write and line else None
    name = fault.tensor_name or (writing.target if writing else None)
    role = "its result" if obstacle.is_output else "an input"
    subject = "A compiled region" if fault.op and fault.op.kind == C.OpKind.REGION else saver
    needed = f"{subject} needs it for backward, as {role} of shape {obstacle.shape}."
    saved = places(saved=site_of(fault.op))
    if write is None:
        tensor = f"`{name}`" if name else "A tensor"
        reason = f"{tensor} was changed in place. {needed}"
        fix = (
            "Write `x = x + y` in the place of `x += y`, give the op a .clone(), or call "
            "backward() before the optimizer's step(). "
        )
        fix += _UNSEEN_WRITE if fault.op else HOW_TO_GET_LINES
        return _raises(reason, fix, None, saver, f"unseen {saver} {obstacle.shape}", saved)

    if _is_optimizer_step(write):
        how = "step()"
    elif write.name:
        how = label(write)
    else:
        how = "compiled code"
    tensor = f"`{name}`" if name else "a tensor"
    reason = f"This line changes {tensor} by {how}. {needed}"
    reuse = fault.reuse
    if reuse and reuse.made and (reuse.facts.made_again or reuse.facts.used_before):
        reason += " That op belongs to an earlier step, whose graph retain_graph=True has kept."
        fix = (
            f"Detach what is made{carried_from(fault) or at(reuse.made.site)} when each step ends, "
            "and drop retain_graph=True."
        )
        if not reuse.facts.made_again:
            fix = (
                f"The tensor that is made{at(reuse.made.site)} is used at every step. Compute it "
                "anew each time, and drop retain_graph=True. "
            )
            fix += _MUST_LEARN if fault.is_only_way else _AS_CONSTANT
        return _raises(reason, fix, write, saver, "carried", saved)
    variant, fix = _fix(fault, write, saver, writing)
    verdict = _raises(reason, fix, write, saver, variant, saved)
    if variant not in ("flag-argument", "new-tensor", Rule.CLONE_INPUT, Rule.CLONE_RESULT):
        return verdict
    if line and source.stores_its_argument(line):
        verdict = _at_caller_of_helper(verdict, line)
    return _with_library_edit(verdict, fault, write)


def _at_caller_of_helper(verdict: Verdict, helper: Place) -> Verdict:
    """Move the verdict to the line that calls `helper`, if that is known.

    A function that only stores its argument is right to write, so the line to edit is its call.
    """
    site = verdict.site
    if site.library:
        caller = site._replace(library=site.library_caller)
    elif site.callers:
        caller = site._replace(place=site.callers[0])
    else:
        return verdict
    fix = (
        f"This call makes {helper.function}() write into the old tensor. Have it store a new one, "
        f"if an argument or another method does that. Otherwise: {verdict.fix}"
    )
    return dataclasses.replace(
        verdict, site=caller, fix=fix, places=(*verdict.places, ("written", helper))
    )


def _with_library_edit(verdict: Verdict, fault: Fault, write: Op) -> Verdict:
    """Extend the fix if the line to edit is in a library, where it takes a copy of the function."""
    is_clone = verdict.variant in (Rule.CLONE_INPUT, Rule.CLONE_RESULT)
    edited = site_of(fault.op) if is_clone else write.site
    if not (edited.package and edited.nearest):
        return verdict
    function = f"{edited.nearest.function}()" if edited.nearest.function else "that code"
    fix = (
        f"{verdict.fix} That line is inside {edited.package}, so make the change in your own "
        f"version of {function}."
    )
    if write.site.nearest and source.mentions(write.site.nearest, "inplace"):
        fix += " Or turn off the `inplace` setting that it reads."
    elif "." in (fault.tensor_name or ""):
        fix += " Or, since the module updates its own state, call backward() before it runs again."
    return dataclasses.replace(verdict, fix=fix)


def carried_from(fault: Fault) -> str:
    """Return " at file.py:12, and at ..." for the lines that make what one step hands the next."""
    return ", and".join(dict.fromkeys(at(op.site) for op in fault.carried if op.site.nearest))


HOW_TO_GET_LINES = (
    "For the lines, run the program under `gradwalk run --steps all`, or inside `with "
    "gradwalk.trace():` from the forward pass on."
)
_UNSEEN_WRITE = (
    "The write is not in the trace: it came after that closed, from another thread, or from a "
    "kernel outside torch."
)


def _is_optimizer_step(write: Op) -> bool:
    """Return whether the write is part of an optimizer's step."""
    return (
        write.name == "step"
        or write.site.called("wrapper", "optim")
        or write.site.called("step", "optim")
    )


def _fix(fault: Fault, write: Op, saver: str, writing: source.Writing | None) -> tuple[str, str]:
    """Return the variant and the fix for a write in place. `saver` names the op that saved it."""
    site = write.site
    if _is_optimizer_step(write):
        return "step", _REORDER_FIX.format("step()")
    if site.called("_distributed_broadcast_coalesced"):
        return "ddp-buffers", (
            "DDP rewrites the buffers at each forward pass. Pass broadcast_buffers=False to it, or "
            "run one forward pass on the joined inputs."
        )
    if fault.writes_weight:
        return "update", _REORDER_FIX.format("update")
    if any("inplace" in code.co_varnames for code in site.plumbing):
        if site.called("_call_impl"):
            module = site.module or "module"
            return "flag", f"Build the {module} with inplace=False, or set its .inplace to False."
        return "flag-argument", "Pass inplace=False."
    if writing and writing.out_of_place and not fault.writes_view:
        return "new-tensor", f"Make a new tensor: `{writing.out_of_place}`."
    if fault.obstacle.is_output:
        return Rule.CLONE_RESULT, (
            f"Write into a copy: put .clone() after the call of {saver}, on the line that saves it."
        )
    return Rule.CLONE_INPUT, (
        f"Give {saver} a copy: put .clone() on that tensor, on the line that saves it."
    )


def _raises(
    reason: str, fix: str, write: Op | None, saver: str, variant: str, saved: Places
) -> Verdict:
    cause, site = Cause.MODIFIED_IN_PLACE, site_of(write)
    return Verdict(cause, reason, fix, site, saver, "unknown", variant, places=saved, raises=True)


def by_error_alone(error: str) -> Verdict:
    """Return the verdict for a write in place, when only torch's error shows it.

    The graph shows no such tensor, so the node that saved it is one that the graph hides.
    """
    told = error.partition("operation: ")[2].partition(" Hint")[0]
    return Verdict(
        Cause.MODIFIED_IN_PLACE,
        "A tensor that backward needs was changed in place. Only a checkpoint or TorchScript "
        "holds it, so the graph does not show it. "
        f"torch says: {told}",
        "Run it once without the checkpoint, or unscripted, to get the lines.",
        status="unknown",
        variant="hidden",
        raises=True,
    )


_DETACH = "detach it when each step ends, as in `state = state.detach()`"
_UNSEEN = "A tensor from before the trace", "the line that makes it"
_COMPUTED_ONCE = (
    "If it should learn, move {} into the loop, or into forward() or the closure, so that it runs "
    "before each backward()."
)
_IN_CONSTRUCTOR = (
    "If it should learn, keep the Parameter itself as an attribute, and compute this from it in "
    "forward()."
)
_IN_CACHE = (
    "If it should learn, compute it at every call, and cache it only if it does not require grad."
)
_AS_CONSTANT = (
    "If it is meant as a constant, as fixed features, a target or an old policy's values are, put "
    ".detach() on it."
)
_MUST_LEARN = (
    "An optimizer holds weights that learn only through it, so a .detach() would stop them."
)


def freed(fault: Fault) -> Verdict:
    """Return the verdict for a node whose saved tensors an earlier backward pass has freed."""
    name = label(fault.op) if fault.op else node_label(fault.obstacle.node.name)
    reuse = fault.reuse
    if reuse is None:
        return without_history(name)
    variant, reason, fix = _wording_for_reuse(reuse, fault.is_only_way)
    if variant == "carried" and len({op.site.nearest for op in fault.carried}) > 1:
        fix += f" Do so for all that is carried over: what is made{carried_from(fault)}."
    if reuse.kept_in and variant in ("carried", "outside-loop", "later-step"):
        reason += f" It is kept in {' and '.join(f'`{name}`' for name in reuse.kept_in)}."
    cause, site = Cause.FREED_GRAPH, site_of(reuse.made)
    roles = {"saved": site_of(fault.op), "freed": reuse.earlier_pass, "reused": site_of(reuse.used)}
    # Where one call of the user's holds several of these, only the library's lines tell them apart.
    for role, own in list(roles.items()):
        if own.place == site.place:
            roles[role] = Site(own.nearest)
    involved = places(**roles)
    return Verdict(cause, reason, fix, site, name, "unknown", variant, places=involved, raises=True)


def _wording_for_reuse(reuse: Reuse, is_only_way: bool) -> tuple[str, str, str]:
    """Return the variant, the reason and the fix for the way in which a freed graph is reused.

    `is_only_way` means that some weight learns only through the reused tensor.
    """
    facts = reuse.facts
    it, line = ("The result of this line", "this line") if reuse.made else _UNSEEN
    made = site_of(reuse.made).nearest
    is_in_constructor = made is not None and made.function.endswith("__init__")
    once = _IN_CONSTRUCTOR if is_in_constructor else _COMPUTED_ONCE.format(line)
    if reuse.kept_in and all("." in name for name in reuse.kept_in) and not is_in_constructor:
        once = _IN_CACHE
    once += f" {_MUST_LEARN if is_only_way else _AS_CONSTANT}"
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
    """Return the verdict for a freed graph, when no trace shows which tensor was reused."""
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
