"""A tensor that backward needs was changed after it had been saved."""

from __future__ import annotations

from gradwalk._causes.verdict import Places, Verdict, at, label, node_label, places, site_of
from gradwalk._evidence import source
from gradwalk._evidence.faults import Fault
from gradwalk._evidence.trace import Op
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause, Rule

_ORDER = (
    "Compute the failing loss after that {0}, or call its backward() before. If it is another "
    "optimizer's loss, give backward() inputs=, so that it adds nothing to these weights' .grad."
)


def modified(fault: Fault) -> Verdict:
    obstacle, write = fault.obstacle, fault.write
    saver = label(fault.op) if fault.op else node_label(obstacle.node.name)
    line = write.site.place if write and not write.site.library else None
    writing = source.writing_at(line, write.name) if write and line else None
    name = fault.tensor_name or (writing.target if writing else None)
    role = "its result" if obstacle.is_output else "an input"
    subject = "A compiled region" if fault.op and fault.op.kind == C.OpKind.REGION else saver
    needed = f"{subject} needs it for backward, as {role} of shape {obstacle.shape}."
    saved = places(saved=site_of(fault.op))
    if write is None:
        reason = f"{f'`{name}`' if name else 'A tensor'} was changed in place. {needed}"
        fix = (
            "Write `x = x + y` in the place of `x += y`, give the op a .clone(), or call "
            "backward() before the optimizer's step(). "
        ) + (_UNSEEN_WRITE if fault.op else HOW_TO_GET_LINES)
        return _raises(reason, fix, None, saver, f"unseen {saver} {obstacle.shape}", saved)

    how = "step()" if _is_optimizers(write) else label(write) if write.name else "compiled code"
    reason = f"This line changes {f'`{name}`' if name else 'a tensor'} by {how}. {needed}"
    reuse = fault.reuse
    if reuse and reuse.made and (reuse.facts.made_again or reuse.facts.used_before):
        reason += " That op belongs to an earlier step, whose graph retain_graph=True has kept."
        fix = (
            f"Detach what is made{carried_from(fault) or at(reuse.made.site)} when each step ends, "
            "and drop retain_graph=True."
        )
        if not reuse.facts.made_again:
            fix = (
                f"The tensor that is made{at(reuse.made.site)} is used at every step. Detach it if "
                "it is meant as a constant, or else compute it anew each time; and drop "
                "retain_graph=True."
            )
        return _raises(reason, fix, write, saver, "carried", saved)
    variant, fix = _fix(fault, write, saver, writing)
    return _raises(reason, fix, write, saver, variant, saved)


def carried_from(fault: Fault) -> str:
    """The lines that make each of the tensors which a step takes over from the last."""
    return ", and".join(dict.fromkeys(at(op.site) for op in fault.carried if op.site.nearest))


HOW_TO_GET_LINES = (
    "For the lines, run the program under `gradwalk run --steps all`, or inside `with "
    "gradwalk.trace():` from the forward pass on."
)
_UNSEEN_WRITE = (
    "The write is not in the trace: it came after that closed, from another thread, or from a "
    "kernel outside torch."
)


def _is_optimizers(write: Op) -> bool:
    return (
        write.name == "step"
        or write.site.called("wrapper", "optim")
        or write.site.called("step", "optim")
    )


def _fix(fault: Fault, write: Op, saver: str, writing: source.Writing | None) -> tuple[str, str]:
    site = write.site
    if _is_optimizers(write):
        return "step", _ORDER.format("step()")
    if site.called("_distributed_broadcast_coalesced"):
        return "ddp-buffers", (
            "DDP rewrites the buffers at each forward pass. Pass broadcast_buffers=False to it, or "
            "run one forward pass on the joined inputs."
        )
    if fault.writes_weight:
        return "update", _ORDER.format("update")
    if any("inplace" in code.co_varnames for code in site.plumbing):
        if site.called("_call_impl"):
            module = site.module or "module"
            return "flag", f"Build the {module} with inplace=False, or set its .inplace to False."
        if not site.library:
            return "flag", "Pass inplace=False."
    if site.library and fault.op and fault.op.site.library and fault.op.site.place == site.place:
        return "library", (
            "Both ops are inside the library. If the module has an `inplace` setting, turn it off. "
            "If it updates its own state, call backward() before you call it again."
        )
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
    """The graph shows no such tensor, so the node is one that the graph hides."""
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
