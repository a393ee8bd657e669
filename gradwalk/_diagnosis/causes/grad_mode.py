"""Its values pass through ops that ran with grad mode off."""

from __future__ import annotations

import dataclasses

from gradwalk._diagnosis.cut import IF_MEANT, KEEP_GRAPH, Cut
from gradwalk._diagnosis.verdict import Verdict, at
from gradwalk._evidence.trace import Op, Site
from gradwalk._report.finding import Cause


def no_create_graph(cut: Cut) -> Verdict | None:
    op = cut.op
    if not (op.engine and op.grad_off):
        return None
    call = "backward()" if op.site.called("backward") else "autograd.grad()"
    called = op.site.called_by_user
    if called and called.co_name != "grad" and "create_graph" in called.co_varnames:
        call = f"{called.co_name}()"
    through = f"a gradient that {call} took without create_graph=True, which makes it a constant"
    verdict = cut.verdict(
        Cause.NO_CREATE_GRAPH, through, f"Pass create_graph=True to {call}.", call
    )
    return dataclasses.replace(verdict, op=call)


def no_grad(cut: Cut) -> Verdict | None:
    op, off = cut.op, cut.op.grad_mode_off
    if not op.grad_off:
        return None
    if off and off.is_bare and off.lasted and not op.inference:
        return Verdict(
            Cause.NO_GRAD,
            "This line turns grad mode off, and it was still off when the output was computed.",
            "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`, which restore the "
            "mode when the block ends.",
            off.site,
            "set_grad_enabled(False)",
            variant="left-off",
        )
    block = off.site if off else Site()
    variant, origin, fix = _origin(op, block)
    verdict = cut.verdict(Cause.NO_GRAD, "ops that ran with grad mode off", fix, variant, origin)
    return dataclasses.replace(verdict, root=block.nearest)


def _origin(op: Op, block: Site) -> tuple[str, str, str]:
    """The variant, a sentence on who switched grad mode off, and the fix."""
    mode = "torch.inference_mode()" if op.inference else "torch.no_grad()"
    is_decorator = block.called("decorate_context")
    if block.called("step", "optim") or op.site.called("wrapper", "optim"):
        fix = (
            "Write the update out of place, as `w - lr * grad`, and use it through functional_call."
        )
        return "optimizer", "An optimizer's step is not differentiable.", fix
    if block.library:
        start = "" if is_decorator else f", from {block.library}"
        fix = (
            "Compute it again outside that call, as by running the model on what generate() "
            f"returned. {IF_MEANT}"
        )
        return "library", f"The library runs this under {mode}{start}.", fix
    if is_decorator:
        origin = f"The function called{at(block, quote=False)} is decorated with @{mode}."
        return "decorator", origin, f"Remove the decorator. {IF_MEANT}"
    if (called := block.called_by_user) and block.instruction == op.site.instruction:
        fix = "Use as_nested_tensor()." if called.co_name == "nested_tensor" else KEEP_GRAPH
        return called.co_name, f"torch's {called.co_name}() switches it off.", fix
    unplaced = " around this line" if op.grad_mode_off else " before the trace began"
    origin = f"Grad mode was switched off{at(block) or unplaced}."
    return mode, origin, f"Move this computation out of {mode}. {IF_MEANT}"
