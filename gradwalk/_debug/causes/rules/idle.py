"""Verdicts on a tensor that has no part in the output."""

import inspect

from torch import nn

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.rules import unknown
from gradwalk._debug.causes.verdict import Verdict, label, site_of
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause, Place
from gradwalk._walk.load import C


def dead_end(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input that went into a result, or is itself one, that never fed the output."""
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None:
        return None
    end = history.last_result
    if end is None and case.facts.maker and case.is_own:
        end = history.made  # it is itself the result that was abandoned
    if end is None:
        return None
    op = trace.op(end)
    if op.kind in (C.OpKind.SOURCE, C.OpKind.UNTRACED, C.OpKind.OTHER_THREAD):
        return unknown.partial_trace()
    reason = "The result of this line never fed the output."
    fix = (
        "Add the result to the loss or pass it on. If it is not needed, remove or freeze what "
        "computes it."
    )
    variant = ""
    if history.last_result is None:
        variant, reason = "itself", "It was computed on this line, and nothing has used it."
        fix = (
            "Pass it on, or ask about the tensor that the output does use. What is computed anew, "
            "as a parametrized weight is at each read, is another tensor."
        )
    elif trace.query.is_differentiated(op.number):
        reason = "The output uses only a gradient of this result, which does not depend on it."
        variant = "linear"
        fix = (
            "The function is linear in it. If the higher derivative should not be zero, add a "
            "smooth non-linearity such as tanh."
        )
        if isinstance(case.subject.value, nn.Parameter):
            variant = "offset"
            fix = (
                "Add a term on the result's own value to the loss. If only its gradient matters, "
                "remove or freeze the parameter."
            )
    verdict = Verdict(Cause.DEAD_END, reason, fix, op.site, label(op), variant=variant)
    return _unless_number_may_return(case, verdict, case.op(history.escape))


def unused(case: Case, cuts: Cuts) -> Verdict:
    """Explain an input from which no tensor was computed. As the last rule, it always applies."""
    home, history = case.home, case.history
    escape = case.op(history.escape) if history else None
    if escape and escape.name in ("pickle", "data_ptr"):
        escape = None  # These are done to every parameter, to save it or to find tied weights.
    read = "Read only for a Python value" if escape else "Never read"
    if _is_bypassed_by_attention(case):
        variant = "out-proj"
        reason = (
            f"{read}: nn.MultiheadAttention takes the weight out of out_proj, and never calls it."
        )
        fix = (
            "Make it part of out_proj.weight, with torch.nn.utils.parametrize. For an adapter, "
            "target the attention module itself."
        )
    elif escape:
        variant = "only-read"
        reason = f"{read}, by {label(escape)} on this line."
        fix = "Compute with the tensor itself, if it should learn. Otherwise freeze it."
    elif home and (home.ran or any(map(case.evidence.homes.ran, home.module.children()))):
        variant = "module-ran"
        reason = f"{read} in the traced forward pass, though the module that owns it ran."
        fix = "Use it in that module's forward, or remove or freeze it."
    elif home and not case.evidence.has_regions:  # compiled code calls no modules
        variant = "module-not-called"
        reason = f"{read} in the traced forward pass, since the module that owns it was not called."
        fix = (
            "Call the module, or give the input that makes it run. If it is not needed, remove or "
            "freeze it."
        )
    else:
        variant = ""
        reason = f"{read} in the traced forward pass."
        fix = (
            "Check that the code which uses it runs, inside the trace, and uses this very "
            "tensor. If it is not needed, remove or freeze it."
        )
    verdict = Verdict(
        Cause.UNUSED, reason, fix, site_of(escape), variant=variant, notes=_note_on_owner(case)
    )
    return _unless_number_may_return(case, verdict, escape)


def _note_on_owner(case: Case) -> tuple[str, ...]:
    """Return a note on the innermost module around the input whose forward is not torch's."""
    home = case.home
    if home is None:
        return ()
    for module in reversed(home.lineage):
        forward = inspect.unwrap(type(module).forward)
        code = getattr(forward, "__code__", None)
        if code and not str(forward.__module__).startswith("torch."):
            place = Place(code.co_filename, code.co_firstlineno)
            return (f"It is part of {type(module).__name__}, whose forward is at {place}.",)
    return ()


def _is_bypassed_by_attention(case: Case) -> bool:
    """Return whether the input is in an out_proj, which nn.MultiheadAttention never calls."""
    home = case.home
    if home is None or home.ran:
        return False
    return any(
        isinstance(owner, nn.MultiheadAttention)
        and type(owner).forward is nn.MultiheadAttention.forward
        and inner is owner.out_proj
        and case.evidence.homes.ran(owner)
        for owner, inner in zip(home.lineage, home.lineage[1:], strict=False)
    )


def _unless_number_may_return(case: Case, verdict: Verdict, escape: Op | None) -> Verdict:
    """Return the verdict, or `undetermined` if a number that left torch may have come back.

    No trace follows Python's numbers, so it would not have seen that.
    """
    trace = case.evidence.trace
    # The trace itself follows a kernel that is given an address.
    if escape is None or escape.name == "data_ptr":
        return verdict
    if trace is None or not trace.number_may_return(escape):
        return verdict
    return unknown.number_not_followed(escape)
