"""The cut comes from how a custom Function or a reentrant checkpoint was called."""

from __future__ import annotations

import dataclasses

from gradwalk._causes.cut import Cut
from gradwalk._causes.cuts import Cuts
from gradwalk._causes.rules import unknown
from gradwalk._causes.verdict import Verdict, label
from gradwalk._core.arguments import requires_grad
from gradwalk._evidence.case import Case
from gradwalk._evidence.trace import Op
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause
from gradwalk._torch.derivatives import marks_non_differentiable

_GRAD_IS_OFF = "A Function's forward runs with grad mode off."
_INSIDE_FORWARD = (
    "To differentiate it there, compute it under `with torch.enable_grad():`. To use it "
    "afterwards, return it from forward as a tensor of its own, and handle its gradient in "
    "backward."
)


def around_function(cut: Cut) -> Verdict | None:
    op = cut.op
    is_result = op.kind == C.OpKind.RESULT
    # A cut in the middle of a checkpoint is an ordinary one, since its recomputation repeats it.
    if op.call is None or (not is_result and op.context in (C.Context.PLAIN, C.Context.CHECKPOINT)):
        return None
    call = cut.trace.op(op.call)
    if op.context != C.Context.FUNCTION:
        return _reentrant_checkpoint(call, leaked=op.context == C.Context.CHECKPOINT)
    if is_result and (op.is_discrete or marks_non_differentiable(call.name)):
        return cut.verdict(
            Cause.NON_DIFFERENTIABLE,
            f"a result of the custom Function {call.name} that has no gradient",
            "Return it from forward as a float tensor, not marked as non-differentiable, and "
            "handle its gradient in backward.",
            "function-result",
        )
    if is_result:
        return cut.verdict(
            Cause.NO_GRAD,
            f"a tensor that the forward of {call.name}, a custom Function, computed and did not "
            "return as one of its results",
            _INSIDE_FORWARD,
            "inside-function",
            _GRAD_IS_OFF,
        )
    if (called := call.site.called_by_user) and called.co_name != "apply":
        return unknown.no_cut_seen()  # torch's own Function, which unwraps a tensor subclass
    return cut.verdict(
        Cause.NO_GRAD,
        f"the forward of {call.name}, a custom Function, which was not given it as an argument",
        f"Pass the tensor to {call.name}.apply() too, and return its gradient from backward.",
        f"captured by {call.name}",
        _GRAD_IS_OFF,
    )


def asked_inside_forward(case: Case, cuts: Cuts) -> Verdict | None:
    """The trace counts on the Function's backward, but the question comes before that exists."""
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None or not history.has_uncut_path:
        return None
    op = case.op(history.first_use)
    if op is None or op.context != C.Context.FUNCTION or op.call is None:
        return None
    if any(map(requires_grad, case.evidence.outputs)):
        return None
    reason = f"This line ran in the forward of {trace.op(op.call).name}. {_GRAD_IS_OFF}"
    return Verdict(
        Cause.NO_GRAD, reason, _INSIDE_FORWARD, op.site, label(op), variant="inside-function"
    )


def _reentrant_checkpoint(call: Op, leaked: bool) -> Verdict:
    reason = (
        "None of this reentrant checkpoint's arguments requires grad, so its backward never runs."
    )
    if leaked:
        reason = (
            "The output uses a tensor that was computed inside this reentrant checkpoint but not "
            "returned from it, and such a tensor has no graph."
        )
    fix = "Pass use_reentrant=False."
    if call.site.package == "transformers":
        fix = 'Call model.gradient_checkpointing_enable({"use_reentrant": False}).'
    verdict = Verdict(Cause.REENTRANT_CHECKPOINT, reason, fix, call.site, "checkpoint()")
    return dataclasses.replace(verdict, suits_caller=call.site.package == "transformers")
