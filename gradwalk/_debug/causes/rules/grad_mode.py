"""Verdicts on values that pass through ops which ran with grad mode off."""

import dataclasses

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.verdict import Cut, Verdict, at, label
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause


def optimizer_step(cut: Cut) -> Verdict | None:
    """Explain a cut inside an optimizer's step(), which runs with grad mode off."""
    op = cut.op
    block = op.grad_mode_off.site if op.grad_mode_off else Site()
    if not op.grad_off or not (block.called("step", "optim") or op.site.called("wrapper", "optim")):
        return None
    fix = "Write the update out of place, as `w - lr * grad`, and use it through functional_call."
    return _grad_off_verdict(
        cut, block, "optimizer", "An optimizer's step is not differentiable.", fix
    )


def no_grad(cut: Cut) -> Verdict | None:
    """Explain a cut by an op that ran with grad mode off, or in inference mode."""
    op, off = cut.op, cut.op.grad_mode_off
    if not (op.grad_off or op.inference):
        return None
    if off and off.is_bare and off.lasted and not op.inference:
        return _left_off(off.site)
    block = off.site if off else Site()
    if block.package:
        variant, origin, fix = _wording_for_library(op, block)
    else:
        variant, origin, fix = _wording_for_user_code(op, block)
    may_be_meant = bool(op.grad_off or block.package or block.decorates)
    return _grad_off_verdict(cut, block, variant, origin, fix, may_be_meant)


def _grad_off_verdict(
    cut: Cut, block: Site, variant: str, origin: str, fix: str, may_be_meant: bool = False
) -> Verdict:
    """Return the verdict for a cut with grad mode off. `origin` says what turned it off."""
    through = "ops that ran with grad mode off"
    verdict = cut.verdict(Cause.NO_GRAD, through, fix, variant, origin, may_be_meant=may_be_meant)
    return dataclasses.replace(verdict, root=block.nearest, suits_caller=True)


def _left_off(site: Site) -> Verdict:
    """Return the verdict for a call that turns grad mode off, with nothing to turn it on again."""
    fix = (
        "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`, which restore the "
        "mode when the block ends."
    )
    return Verdict(
        Cause.NO_GRAD,
        "This line turns grad mode off, and it was still off when the output was computed.",
        "Call torch.set_grad_enabled(True) after this call." if site.package else fix,
        site,
        "set_grad_enabled(False)",
        variant="left-off",
        suits_caller=True,
    )


def _mode(op: Op) -> str:
    return "torch.inference_mode()" if op.inference else "torch.no_grad()"


def _wording_for_user_code(op: Op, block: Site) -> tuple[str, str, str]:
    """Return the variant, the origin and the fix, for grad mode that no library turned off.

    The origin is a sentence on what turned it off.
    """
    mode = _mode(op)
    if block.decorates:
        origin = f"{block.decorates}(){at(block, quote=False)} is decorated with @{mode}."
        return "decorator", origin, "Remove the decorator."
    unplaced = " around this line" if op.grad_mode_off else " before the trace began"
    origin = f"Grad mode was switched off{at(block) or unplaced}."
    if not op.grad_off:
        origin += " enable_grad() does not undo inference mode."
        return mode, origin, _OUT_OF_INFERENCE
    return mode, origin, f"Move this computation out of {mode}."


_OUT_OF_INFERENCE = (
    "Use torch.no_grad() in the place of torch.inference_mode(); enable_grad() does undo that."
)


def _wording_for_library(op: Op, block: Site) -> tuple[str, str, str]:
    """Return the variant, the origin and the fix, for grad mode that a library turned off."""
    function = block.nearest.function if block.nearest else ""
    start = f"{function}() is decorated" if block.decorates else f"from {block.nearest}"
    origin = f"The library runs this under {_mode(op)}: {start}."
    if not op.grad_off:
        origin += " enable_grad() does not undo that."
        fix = (
            "Run this under `with torch.inference_mode(False):`, on a .clone() of each tensor that "
            "was made outside it, or turn off the library's option for inference mode."
        )
    elif not op.site.package or (op.site.place != block.place and block.library):
        fix = "Run this under `with torch.enable_grad():`."
        if op.inference:
            fix = (
                "Run this under `with torch.inference_mode(False), torch.enable_grad():`, on a "
                ".clone() of each tensor that was made outside it."
            )
    elif function.rpartition(".")[2] == "generate":
        fix = "Call the model itself on what generate() returned, and use those logits."
    elif block.decorates:
        fix = (
            f"Call the function without its decorators, as `inspect.unwrap({function})`, or call "
            "the modules that it runs yourself."
        )
    else:
        fix = "Compute it outside that call, by calling the modules that it runs yourself."
    return "library", origin, fix


def stale_cache(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a cut by a cache that a module filled with grad mode off, as in an evaluation."""
    cut = cuts.first(case)
    if cut is None or cut.cause is not Cause.NO_GRAD:
        return None
    for name, made, use in case.evidence.caches:
        block = made.grad_mode_off.site if made.grad_mode_off else Site()
        if block.module is None and block.nearest is not None and block.nearest == cut.root:
            return Verdict(
                Cause.NO_GRAD,
                f"This line reads `{name}`, a cache that was filled with grad mode off{at(block)}. "
                "So what it holds has no graph.",
                f"Empty `{name}` before training goes on, as in the module's train(). Or fill it "
                "only if torch.is_grad_enabled().",
                use.site,
                label(use),
                variant="cache",
            )
    return None


def target_network(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a network that runs with grad mode off, beside one of the same shape that trains."""
    cut = cuts.first(case)
    if cut is None or cut.cause is not Cause.NO_GRAD or not cut.may_be_meant or case.home is None:
        return None
    if not case.evidence.has_trained_twin(case.home):
        return None
    fix = (
        "This network has the shape of one that trains, as a target network or a teacher has. Keep "
        "grad mode off, freeze it with requires_grad_(False), and leave it out of any optimizer."
    )
    return dataclasses.replace(cut, fix=fix, may_be_meant=False, variant="target-network")


def inference_tensor(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a tensor made in inference mode. Autograd skips it even after that mode has ended."""
    history, is_inference = case.history, getattr(case.subject.value, "is_inference", None)
    use = case.op(history.first_use) if history else None
    if use is None or use.inference or use.grad_off or not (is_inference and is_inference()):
        return None
    return Verdict(
        Cause.NO_GRAD,
        "It was made under torch.inference_mode(), so autograd does not record its use here.",
        "Make it outside inference mode, or under torch.no_grad().",
        use.site,
        label(use),
        variant="inference-tensor",
    )
