"""Verdicts on cuts inside a custom Function, a checkpoint or one of torch's Python functions."""

import dataclasses
import inspect

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.rules import errors, unknown
from gradwalk._debug.causes.rules.no_derivative import marks_non_differentiable
from gradwalk._debug.causes.verdict import Cut, Verdict, label
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

_GRAD_IS_OFF = "A Function's forward runs with grad mode off."
_INSIDE_FORWARD = (
    "To differentiate it there, compute it under `with torch.enable_grad():`. To use it "
    "afterwards, return it from forward as a tensor of its own, and handle its gradient in "
    "backward."
)


def around_function(cut: Cut) -> Verdict | None:
    """Explain a cut at the boundary of a custom Function or a reentrant checkpoint."""
    op = cut.op
    is_result = op.kind == C.OpKind.RESULT
    # A cut in the middle of a checkpoint is an ordinary one, since its recomputation repeats it.
    if op.call is None or (not is_result and op.context in (C.Context.PLAIN, C.Context.CHECKPOINT)):
        return None
    call = cut.trace.op(op.call)
    if op.context != C.Context.FUNCTION:
        return _reentrant_checkpoint(call, leaked=op.context == C.Context.CHECKPOINT)
    if is_result and (op.is_discrete or marks_non_differentiable(call, cut.trace.sources(op))):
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
    called = call.site.called_by_user
    if called and called.co_name != "apply":
        return unknown.no_cut_seen()  # This is torch's own Function, unwrapping a tensor subclass.
    return cut.verdict(
        Cause.NO_GRAD,
        f"the forward of {call.name}, a custom Function, which was not given it as an argument",
        f"Pass the tensor to {call.name}.apply() too, and return its gradient from backward.",
        f"captured by {call.name}",
        _GRAD_IS_OFF,
    )


def asked_inside_forward(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a question that was asked inside a custom Function's forward, where grad is off.

    The trace shows no cut because it counts on the Function's backward, whose node is not connected
    to the outputs yet.
    """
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
    """Return the verdict for a reentrant checkpoint that cuts the graph.

    `leaked` means that the output uses a tensor which the checkpoint computed but did not return.
    """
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


#: What to use in the place of each of torch's functions that drops the graph.
_FIXES_BY_FUNCTION = {
    "state_dict": "Use dict(model.named_parameters()), or state_dict(keep_vars=True).",
    "stack_module_state": "Stack the models' own parameters with torch.stack, or train the "
    "tensors that it returns.",
    "vector_to_parameters": "Split the vector into a dict of views, and run the model on those "
    "with torch.func.functional_call.",
    "from_pretrained": "Look the rows up in the tensor itself, with F.embedding(indices, tensor).",
    "nested_tensor": "Use as_nested_tensor().",
}


def without_create_graph(cut: Cut) -> Verdict | None:
    """Explain a cut that is a gradient taken without create_graph=True.

    This covers functions such as jacobian(), which also detach their inputs and results unless they
    are given that flag.
    """
    op, called = cut.op, cut.op.site.called_by_user
    has_flag = called is not None and "create_graph" in inspect.getargs(called).args
    applies = op.grad_off if op.engine else has_flag
    if not applies:
        return None
    if op.creates_graph:
        return errors.not_twice(cut.trace.forward_op(op))
    call = "backward()" if op.site.called("backward") else "autograd.grad()"
    if called and has_flag and called.co_name != "grad":
        call = f"{called.co_name}()"
    through = f"a gradient that {call} took without create_graph=True, which makes it a constant"
    if not op.engine:
        through = f"{call}, which detaches its inputs and results unless it has create_graph=True"
    fix = f"Pass create_graph=True to {call}."
    return dataclasses.replace(cut.verdict(Cause.NO_CREATE_GRAPH, through, fix, call), op=call)


def drops_graph(cut: Cut) -> Verdict | None:
    """Explain a cut inside one of torch's own Python functions, such as state_dict()."""
    op = cut.op
    called = op.site.called_by_user
    if op.site.called("_save_to_state_dict"):
        name = "state_dict"
    elif called:
        name = called.co_name
    else:
        return None
    if op.grad_off:
        block = op.grad_mode_off.site if op.grad_mode_off else None
        if not block or block.instruction != op.site.instruction:
            return None  # the caller had turned grad mode off
        cause, does = Cause.NO_GRAD, "runs with grad mode off"
    elif (op.computes and op.name != "set_") or _leaves_torch(cut):
        return None
    elif _enables_grad_in_same_call(cut) or op.site.called("__new__", "parameter.py"):
        cause, does = Cause.REWRAPPED, "makes a new leaf with no history"
    else:
        cause, does = Cause.DETACHED, "detaches it"
    otherwise = f"Do that step with ordinary ops on the tensor, in the place of {name}()."
    through, fix = f"torch's {name}(), which {does}", _FIXES_BY_FUNCTION.get(name, otherwise)
    verdict = cut.verdict(cause, through, fix, name, may_be_meant=name not in _FIXES_BY_FUNCTION)
    return dataclasses.replace(verdict, op=f"{name}()")


def _leaves_torch(cut: Cut) -> bool:
    """Return whether the value leaves torch in the cut's own statement."""
    return any(op.kind == C.OpKind.ESCAPE for op in cut.line)


def _enables_grad_in_same_call(cut: Cut) -> bool:
    """Return whether the call that cuts also turns requires_grad on, which makes a new leaf."""
    call = cut.op.site.instruction
    return any(op.kind == C.OpKind.ENABLE and op.site.instruction == call for op in cut.path)
