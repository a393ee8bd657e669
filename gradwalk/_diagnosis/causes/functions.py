"""The cut comes from how a custom Function or a reentrant checkpoint was called."""

from __future__ import annotations

from gradwalk._diagnosis.cut import Cut
from gradwalk._diagnosis.verdict import Verdict
from gradwalk._evidence.trace import Op
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause


def around_function(cut: Cut) -> Verdict | None:
    op = cut.op
    is_result = op.kind == C.OpKind.RESULT
    # A cut in the middle of a checkpoint is an ordinary one, since its recomputation repeats it.
    if op.call is None or (not is_result and op.context in (C.Context.PLAIN, C.Context.CHECKPOINT)):
        return None
    call = cut.trace.op(op.call)
    if op.context != C.Context.FUNCTION:
        return _reentrant_checkpoint(call, leaked=op.context == C.Context.CHECKPOINT)
    if is_result:
        return cut.verdict(
            Cause.NON_DIFFERENTIABLE,
            f"a tensor that the custom Function {call.name} made, but has no backward for",
            "Return it from forward, not marked as non-differentiable, and handle its gradient in "
            "backward.",
            "function-result",
        )
    return cut.verdict(
        Cause.NO_GRAD,
        f"the forward of {call.name}, a custom Function, which was not given it as an argument",
        f"Pass the tensor to {call.name}.apply() too, and return its gradient from backward.",
        f"captured by {call.name}",
        "A Function's forward runs with grad mode off.",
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
    return Verdict(Cause.REENTRANT_CHECKPOINT, reason, fix, call.site, "checkpoint()")
