"""Its values reach the output, and somewhere on the way no edge follows them."""

from __future__ import annotations

import dataclasses
import re

from gradwalk._diagnosis.evidence import Op, Site
from gradwalk._diagnosis.verdict import Verdict, at, label, node_label
from gradwalk._report.finding import Cause

_IF_MEANT = "If the cut is meant, freeze what lies before it."
_KEEP_GRAPH = f"Compute this with ops that keep the graph. {_IF_MEANT}"


def _cut(cause: Cause, op: Op, through: str, fix: str, more: str = "") -> Verdict:
    reason = f"Everything before this line feeds the output only through {through}. {more}"
    return Verdict(cause, reason.strip(), fix, op.site, label(op))


def detached(op: Op) -> Verdict:
    if op.site.called("state_dict") or op.site.called("_save_to_state_dict"):
        fix = "Use dict(model.named_parameters()), or state_dict(keep_vars=True)."
        cut = _cut(Cause.DETACHED, op, "state_dict(), which detaches every tensor", fix)
        return dataclasses.replace(cut, op="state_dict()")
    if op.kind in ("store", "refresh"):
        fix = "Write to the tensor itself, not to its .data or detach(), or compute a new tensor."
        return _cut(Cause.DETACHED, op, "a write into an alias that autograd does not follow", fix)
    if op.name == "data":
        return _cut(
            Cause.DETACHED, op, ".data", f"Use the tensor itself, without .data. {_IF_MEANT}"
        )
    if op.name == "set_":
        return _cut(Cause.DETACHED, op, "its storage, which has no history", _KEEP_GRAPH)
    if called := op.site.called_by_user:
        return _cut(
            Cause.DETACHED, op, f"{label(op)}, inside torch's {called.co_name}()", _KEEP_GRAPH
        )
    if op.site.hides("detach"):
        return _cut(Cause.DETACHED, op, f"{label(op)}, inside a call on this line", _KEEP_GRAPH)
    return _cut(Cause.DETACHED, op, label(op), f"Remove .{label(op)}. {_IF_MEANT}")


def rewrapped(op: Op, by: str) -> Verdict:
    fix = {
        "nn.Parameter()": "Keep the computed tensor as it is, in a variable or a plain attribute. "
        "nn.Parameter is for weights made once, in __init__.",
        "torch.tensor()": "Use the tensor itself: .to(dtype, device) converts it and .clone() "
        "copies it, and both keep the graph.",
        "torch.tensor([...])": "Join the tensors with torch.stack([...]) or torch.cat([...]).",
        "requires_grad_()": "Drop the detach and the requires_grad_(). To read the gradient of an "
        "intermediate tensor, call .retain_grad() on it.",
    }[by]
    cut = _cut(Cause.REWRAPPED, op, f"{by}, which makes a new leaf with no history", fix)
    return dataclasses.replace(cut, op=by)


def no_grad(op: Op) -> Verdict:
    if op.switch_is_bare and op.switch_stayed and not op.inference:
        return Verdict(
            Cause.NO_GRAD,
            "This line turns grad mode off, and it was still off when the output was computed.",
            "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`, which restore the "
            "mode when the block ends.",
            op.switch,
            "set_grad_enabled(False)",
        )
    mode = "torch.inference_mode()" if op.inference else "torch.no_grad()"
    fix = f"Move this computation out of {mode}. {_IF_MEANT}"
    origin = f"Grad mode was switched off{at(op.switch) or ' before the trace began'}."
    if op.switch.called("step", "optim") or op.site.called("wrapper", "optim"):
        origin = "An optimizer's step is not differentiable."
        fix = (
            "Write the update out of place, as `w - lr * grad`, and use it through functional_call."
        )
    elif op.switch.library:
        start = "" if op.switch.called("decorate_context") else f", from {op.switch.library}"
        origin = f"The library runs this under {mode}{start}."
        fix = (
            "Compute it again outside that call, as by running the model on what generate() "
            f"returned. {_IF_MEANT}"
        )
    elif op.switch.called("decorate_context"):
        origin = f"The function called{at(op.switch, quote=False)} is decorated with @{mode}."
        fix = f"Remove the decorator. {_IF_MEANT}"
    elif (called := op.switch.called_by_user) and op.switch.instruction == op.site.instruction:
        origin = f"torch's {called.co_name}() switches it off."
        fix = "Use as_nested_tensor()." if called.co_name == "nested_tensor" else _KEEP_GRAPH
    cut = _cut(Cause.NO_GRAD, op, "ops that ran with grad mode off", fix, origin)
    return dataclasses.replace(cut, root=op.switch.nearest)


def captured(op: Op, function: str) -> Verdict:
    return _cut(
        Cause.NO_GRAD,
        op,
        f"the forward of {function}, a custom Function, which was not given it as an argument",
        f"Pass the tensor to {function}.apply() too, and return its gradient from backward.",
        "A Function's forward runs with grad mode off.",
    )


def non_differentiable(op: Op) -> Verdict:
    name = op.name.strip("_")
    if name in ("gt", "ge", "lt", "le", "eq", "ne", "greater", "less"):
        through = f"a comparison, {label(op)}"
        fix = (
            "Train on the values from before the comparison, or on a smooth form such as "
            "torch.sigmoid(k * (a - b)), and keep the hard one for metrics."
        )
    elif name in ("to", "to_copy", "type_as", "copy"):
        through = "a cast to an integer or boolean type"
        fix = (
            "Stay in floating point. To round and still train, use `x + (x.round() - x).detach()`."
        )
    elif name in ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "multinomial"):
        through = f"the indices that {label(op)} returns"
        fix = (
            "Use the scores and not the indices: give the logits to the loss, weight by softmax, "
            "or draw with F.gumbel_softmax(logits, hard=True)."
        )
    elif op.name == "_values":
        through, fix = "_values(), which detaches", "Use .coalesce().values()."
    else:
        through = f"{label(op)}, which has no derivative"
        fix = "Use a smooth op in its place, or write a custom autograd.Function with a backward."
    return _cut(Cause.NON_DIFFERENTIABLE, op, through, fix)


def sampled(op: Op) -> Verdict:
    discrete = r"categorical|bernoulli|nomial|poisson|geometric|mixture"
    fix = "Call rsample() in the place of sample()."
    if any(re.search(rf"({discrete})\w*\.py$", code.co_filename) for code in op.site.plumbing):
        fix = (
            "This distribution has no rsample(). Put its log_prob(sample) into the loss, or draw "
            "with F.gumbel_softmax(logits, hard=True)."
        )
    cut = _cut(Cause.NON_DIFFERENTIABLE, op, "sample(), which carries no gradient", fix)
    return dataclasses.replace(cut, op="sample()")


def collective(op: Op) -> Verdict:
    fix = (
        "Use the function of the same name in torch.distributed.nn.functional, which has a "
        "backward."
    )
    if "gather" in op.name:
        fix += " Or put this rank's own tensor back: `parts[rank] = local`."
    name = f"{op.site.plumbing[-1].co_name}()" if op.site.plumbing else label(op)
    return _cut(
        Cause.NON_DIFFERENTIABLE, op, f"a collective, {name}, which autograd does not follow", fix
    )


def undifferentiated_result(op: Op) -> Verdict:
    through = f"a tensor that the custom Function {op.name} made, but has no backward for"
    fix = (
        "Return it from forward, not marked as non-differentiable, and handle its gradient in "
        "backward."
    )
    return _cut(Cause.NON_DIFFERENTIABLE, op, through, fix)


def dropped(node: str, has_derivative: bool, op: Op | None) -> Verdict:
    """The graph has an edge, and the engine sends nothing along it."""
    if op is not None and op.kind == "collective":
        return collective(op)
    name = node_label(node) if op is None else label(op)
    reason = f"The backward of {name} returns None for it ({node})."
    fix = "Return a gradient for this argument from backward, or use an output that depends on it."
    if not has_derivative:
        reason = (
            f"Every path crosses an operator with no autograd formula ({node}), which passes "
            "nothing on."
        )
        fix = (
            "Give the operator a backward with torch.library.register_autograd, or use one that "
            "has it."
        )
    return Verdict(Cause.NON_DIFFERENTIABLE, reason, fix, op.site if op else Site(), name)


def raises(node: str, op: Op | None) -> Verdict:
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        f"The graph leads here, but .backward() will raise on the way, at a {node} node: "
        f"{label(op) if op else 'some op'} has no derivative.",
        "Use an op that has a derivative in its place, or detach that op's inputs.",
        op.site if op else Site(),
        node,
        "unknown",
    )


def left_torch(op: Op, entry: Op | None) -> Verdict:
    fix = f"Drop {label(op)} and compute with the tensor. Keep {label(op)} for logging only."
    how = label(op)
    if op.name in ("numpy", "to_dlpack"):
        fix = "Do this computation with torch's ops, or wrap it in a custom autograd.Function."
    elif op.name == "pickle":
        fix = "Use the tensor itself, or its .clone(): what is stored and loaded has no history."
    elif how == "item()" and op.site.hides("item"):
        how = "a conversion to a Python number"
        fix = "Compute with torch's functions, not with float(), int() or those of math."
    if entry is not None and entry.site.instruction == op.site.instruction:
        through = f"an argument that {label(entry)} reads as a Python number"
        return _cut(Cause.LEFT_TORCH, op, through, "Write it with ops that take a tensor there.")
    back = (
        "on the same line"
        if not entry or entry.site.nearest == op.site.nearest
        else at(entry.site)[1:]
    )
    more = (
        f"The value seems to return to torch {back}; that link is inferred, since no trace "
        "follows Python's numbers."
    )
    return _cut(Cause.LEFT_TORCH, op, f"{how}, where the value leaves torch", fix, more)


def no_create_graph(op: Op) -> Verdict:
    call = "backward()" if op.site.called("backward") else "autograd.grad()"
    called = op.site.called_by_user
    if called and called.co_name != "grad" and "create_graph" in called.co_varnames:
        call = f"{called.co_name}()"
    through = f"a gradient that {call} took without create_graph=True, which makes it a constant"
    cut = _cut(Cause.NO_CREATE_GRAPH, op, through, f"Pass create_graph=True to {call}.")
    return dataclasses.replace(cut, op=call)


def reentrant_checkpoint(call: Op, leaked: bool) -> Verdict:
    reason = (
        "None of this reentrant checkpoint's arguments requires grad, so its backward never runs."
    )
    if leaked:
        reason = (
            "The output uses a tensor that was computed inside this reentrant checkpoint but not "
            "returned from it, and such a tensor has no graph."
        )
    return Verdict(
        Cause.REENTRANT_CHECKPOINT, reason, "Pass use_reentrant=False.", call.site, "checkpoint()"
    )


def beside(cut: Verdict, other: Verdict) -> Verdict:
    """Either of two cuts would let a gradient through, if it were mended."""
    note = f"Another way is cut too: {other.cause}, by {other.op}{at(other.site)}."
    reason = cut.reason.replace("feeds the output only through", "feeds the output through")
    return dataclasses.replace(cut, reason=reason).noting(note)


def second_cut(other: Verdict) -> str:
    return f"A second cut follows: {other.cause}, by {other.op}{at(other.site)}."
