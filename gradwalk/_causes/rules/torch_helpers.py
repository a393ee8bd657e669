"""The cut is made inside one of torch's own Python functions, so the call is what to change."""

from __future__ import annotations

import dataclasses
import inspect

from gradwalk._causes.cut import Cut
from gradwalk._causes.rules import raising
from gradwalk._causes.verdict import Verdict
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

_IN_ITS_PLACE = {
    "state_dict": "Use dict(model.named_parameters()), or state_dict(keep_vars=True).",
    "stack_module_state": "Stack the models' own parameters with torch.stack, or train the "
    "tensors that it returns.",
    "vector_to_parameters": "Split the vector into a dict of views, and run the model on those "
    "with torch.func.functional_call.",
    "from_pretrained": "Look the rows up in the tensor itself, with F.embedding(indices, tensor).",
    "nested_tensor": "Use as_nested_tensor().",
}


def without_create_graph(cut: Cut) -> Verdict | None:
    """Helpers such as jacobian() also detach their inputs and results, unless given that flag."""
    op, called = cut.op, cut.op.site.called_by_user
    has_flag = called is not None and "create_graph" in inspect.getargs(called).args
    if not (op.grad_off if op.engine else has_flag):
        return None
    if op.creates_graph:
        return raising.not_twice(cut.trace.forward_op(op))
    call = "backward()" if op.site.called("backward") else "autograd.grad()"
    if called and has_flag and called.co_name != "grad":
        call = f"{called.co_name}()"
    through = f"a gradient that {call} took without create_graph=True, which makes it a constant"
    if not op.engine:
        through = f"{call}, which detaches its inputs and results unless it has create_graph=True"
    fix = f"Pass create_graph=True to {call}."
    return dataclasses.replace(cut.verdict(Cause.NO_CREATE_GRAPH, through, fix, call), op=call)


def drops_graph(cut: Cut) -> Verdict | None:
    op = cut.op
    called = op.site.called_by_user
    name = "state_dict" if op.site.called("_save_to_state_dict") else called and called.co_name
    if name is None:
        return None
    if op.grad_off:
        block = op.grad_mode_off.site if op.grad_mode_off else None
        if not block or block.instruction != op.site.instruction:
            return None  # the caller had turned grad mode off
        cause, does = Cause.NO_GRAD, "runs with grad mode off"
    elif (op.computes and op.name != "set_") or any(
        each.kind == C.OpKind.ESCAPE for each in cut.line
    ):
        return None
    elif any(
        each.kind == C.OpKind.ENABLE and each.site.instruction == op.site.instruction
        for each in cut.path
    ) or op.site.called("__new__", "parameter.py"):
        cause, does = Cause.REWRAPPED, "makes a new leaf with no history"
    else:
        cause, does = Cause.DETACHED, "detaches it"
    otherwise = f"Do that step with ordinary ops on the tensor, in the place of {name}()."
    through, fix = f"torch's {name}(), which {does}", _IN_ITS_PLACE.get(name, otherwise)
    verdict = cut.verdict(cause, through, fix, name, may_be_meant=name not in _IN_ITS_PLACE)
    return dataclasses.replace(verdict, op=f"{name}()")
