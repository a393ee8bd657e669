"""Every cause, with its wording and its fix. Which one applies is decided in decide.py.

A reason names no tensor, so that it can speak for a whole group.
"""

from __future__ import annotations

import dataclasses
import os
import re

from gradwalk._diagnosis.evidence import Op, Site
from gradwalk._report.finding import Cause, Place, Status

_IF_MEANT = "If the cut is meant, freeze what lies before it."
_RERUN = (
    "    with gradwalk.trace() as t: output = ...  # the whole forward pass\n"
    "    print(gradwalk.explain(output, inputs, trace=t))"
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    cause: Cause | None = None
    reason: str = ""
    fix: str | None = None
    site: Site = Site()  # noqa: RUF009
    op: str | None = None
    status: Status = "unreachable"
    notes: tuple[str, ...] = ()
    root: Place | None = None
    way: tuple[str, ...] = ()
    verified: bool = False

    def noting(self, *notes: str) -> Verdict:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


REACHED = Verdict(status="reachable")


def label(op: Op) -> str:
    """An op as the user would have written it."""
    if op.kind in ("call", "result"):
        return f"{op.name}.apply()"
    names = {
        "data": ".data",
        "_local_scalar_dense": "item()",
        "is_nonzero": "bool()",
        "lift_fresh": "torch.tensor()",
    }
    return names.get(op.name, f"{op.name}()") if op.name else "requires_grad_()"


def node_label(name: str) -> str:
    """SignBackward0 is sign(); a Function keeps its class name."""
    if generated := re.fullmatch(r"(.+)Backward\d\w*", name):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", generated[1]).lower() + "()"
    return {"CopyBackwards": "copy_()"}.get(name, name.removesuffix("Backward"))


def at(site: Site, quote: bool = True) -> str:
    place = site.nearest
    if place is None:
        return ""
    source = f" (`{place.source}`)" if quote and place.source else ""
    return f" at {os.path.basename(place.file)}:{place.line}{source}"


def _cut(cause: Cause, op: Op, through: str, fix: str, more: str = "") -> Verdict:
    reason = f"Everything before this line feeds the output only through {through}. {more}"
    return Verdict(cause, reason.strip(), fix, op.site, label(op))


# frozen


def frozen(is_discrete: bool, is_parameter: bool) -> Verdict:
    if is_discrete:
        return Verdict(
            Cause.FROZEN,
            "Integer and boolean tensors cannot require grad.",
            "Differentiate the float tensor that is made from it, such as the embeddings of token "
            "ids, or make it a float tensor with requires_grad=True from the start.",
        )
    fix = "Call .requires_grad_() on it before the forward pass."
    if not is_parameter:
        fix += " If it came from state_dict(), take it from named_parameters() instead."
    return Verdict(Cause.FROZEN, "requires_grad is False.", fix)


def frozen_by_switch(op: Op, is_own: bool, flagged_module: str | None) -> Verdict:
    if not is_own:
        reason = "It is computed only from tensors that do not require grad; this line froze them."
        fix = (
            "Call .requires_grad_() on the model's input before the forward pass. The weights "
            "can stay frozen."
        )
    elif flagged_module:
        reason = (
            "This line turned requires_grad off. `requires_grad = True` was set on the "
            f"{flagged_module} module, where it is a plain attribute that nothing reads."
        )
        fix = "Call module.requires_grad_(True), which reaches the module's parameters."
    else:
        reason = "This line turned requires_grad off."
        fix = "Leave it out here, or call .requires_grad_() on it before the forward pass."
    return Verdict(Cause.FROZEN, reason, fix, op.site, "requires_grad_()")


def frozen_by_cut(cut: Verdict) -> Verdict:
    reason = f"requires_grad is False, since it was made through {cut.op} on this line."
    if cut.cause is Cause.NO_GRAD:
        reason = "requires_grad is False, since it was computed here with grad mode off."
    return dataclasses.replace(cut, cause=Cause.FROZEN, reason=reason, status="unreachable")


# Cuts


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
    if (
        op.site.plumbing
        and op.site.plumbing[0].co_name.isidentifier()
        and op.site.plumbing[0].co_name[0] != "_"
    ):
        through = f"{label(op)}, inside torch's {op.site.plumbing[0].co_name}()"
        return _cut(
            Cause.DETACHED, op, through, f"Compute this with ops that keep the graph. {_IF_MEANT}"
        )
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
        origin = f"The library runs this under {mode}, from {op.switch.library}."
        fix = (
            "Compute it again outside that call, as by running the model on what generate() "
            f"returned. {_IF_MEANT}"
        )
    elif op.switch.called("decorate_context"):
        origin = f"The function called{at(op.switch, quote=False)} is decorated with @{mode}."
        fix = f"Remove the decorator. {_IF_MEANT}"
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
    if op.name == "numpy":
        fix = "Do this computation with torch's ops, or wrap it in a custom autograd.Function."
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
    return _cut(Cause.LEFT_TORCH, op, f"{label(op)}, where the value leaves torch", fix, more)


def no_create_graph(op: Op) -> Verdict:
    call = "backward()" if op.site.called("backward") else "autograd.grad()"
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


def second_cut(other: Verdict) -> str:
    return f"A second cut follows: {other.cause}, by {other.op}{at(other.site)}."


# Other tensors in its place


def enabled_late(switch: Op, use: Op) -> Verdict:
    when = "here" if switch.site.place else "later"
    return Verdict(
        Cause.ENABLED_LATE,
        f"requires_grad was switched on {when}, after the use{at(use.site)}. Autograd does not "
        "look back.",
        "Call .requires_grad_() before that first use, or run the computation again afterwards.",
        switch.site,
        "requires_grad_()",
    )


def derived_input(maker: str, source: str, made: Op | None, use: Op | None) -> Verdict:
    if re.search("slice|select|index|unbind|split|chunk|narrow|gather", maker):
        fix = (
            "Differentiate the whole tensor and slice the gradient, or slice first and run the "
            "forward pass on the slice."
        )
    elif re.search("cat|stack", maker):
        fix = (
            "Differentiate the parts and join their gradients, or join first and run the forward "
            "pass on the result."
        )
    else:
        fix = (
            f"Differentiate the original and apply {maker} to the gradient, or run the forward "
            "pass on this tensor."
        )
    used = at(use.site) if use else ""
    reason = (
        f"It was made by {maker} beside the path to the output, which uses {source} in its "
        f"place{used}."
    )
    return Verdict(Cause.DERIVED_INPUT, reason, fix, made.site if made else Site(), maker)


def changed_after_use(op: Op) -> Verdict:
    return Verdict(
        Cause.DERIVED_INPUT,
        f"This line changed it in place, by {label(op)}. The output used what it held before.",
        "Use the out-of-place form of this op, under another name.",
        op.site,
        label(op),
    )


def swapped_out(swap: Op) -> Verdict:
    fix = "Ask about the new tensor, and build the optimizer after this line."
    if swap.site.called("swap_tensor"):
        fix = (
            "Differentiate the tensors that were passed in, or compute them from the module's "
            "own: dict(model.named_parameters()) keeps the graph, and state_dict() does not."
        )
    reason = (
        "This line put another tensor in its place in the module, and the output uses that one."
    )
    return Verdict(Cause.REPLACED, reason, fix, swap.site, "assignment")


def stale_reference(use: Op, kept_as: str | None = None) -> Verdict:
    where = f" (`{kept_as}`)" if kept_as else ""
    return Verdict(
        Cause.REPLACED,
        "It was put into the module, but this line still used the old tensor, through a "
        f"reference that the module keeps apart from its parameters{where}.",
        "Read the weights from the module's attributes on each forward, or refresh the cached "
        "list there (for an RNN, _flat_weights).",
        use.site,
        label(use),
    )


def copied(op: Op, by: str) -> Verdict:
    return Verdict(
        Cause.REPLACED,
        f"The output uses the copy that {by} made here, and a copy has no link to its original.",
        "Run the original module with torch.func.functional_call, on weights computed from its "
        "named_parameters().",
        op.site,
        by,
    )


def orphaned() -> Verdict:
    return Verdict(
        Cause.REPLACED,
        "The optimizer holds a tensor that the model no longer has, and that the output does not "
        "use.",
        "Build the optimizer after the last change to the model's layers.",
    )


# No way to the output


def dead_end(op: Op, of_a_gradient: bool) -> Verdict:
    reason = "The result of this line never fed the output."
    fix = (
        "Add the result to the loss or pass it on. If it is not needed, remove or freeze what "
        "computes it."
    )
    if of_a_gradient:
        reason += (
            " The output is made from a gradient, and a gradient does not depend on a tensor in "
            "which the function is linear."
        )
        fix = (
            "If the higher derivative should not be zero, add a smooth non-linearity such as "
            "tanh. Otherwise add this result to the loss, or treat the derivative as zero."
        )
    return Verdict(Cause.DEAD_END, reason, fix, op.site, label(op))


def unused(module_ran: bool | None) -> Verdict:
    if module_ran is None:
        reason = "Never read in the traced forward pass."
        fix = (
            "Check that the code which uses it runs, inside the trace, and uses this very "
            "tensor. If it is not needed, remove or freeze it."
        )
    elif module_ran:
        reason = "Never read in the traced forward pass, though the module that owns it ran."
        fix = "Use it in that module's forward, or remove or freeze it."
    else:
        reason = (
            "Never read in the traced forward pass, since the module that owns it was not called."
        )
        fix = (
            "Call the module, or give the input that makes it run. If it is not needed, remove "
            "or freeze it."
        )
    return Verdict(Cause.UNUSED, reason, fix)


def bypassed_by_attention() -> Verdict:
    return Verdict(
        Cause.UNUSED,
        "Never read: nn.MultiheadAttention takes the weight out of out_proj, and never calls it.",
        "Put the adapter on the attention module itself, not on its out_proj.",
    )


def may_return(escape: Op) -> str:
    return (
        f"A value computed from it left torch by {label(escape)}{at(escape.site)}. No way back was "
        "found, but Python's numbers cannot be traced: if it does return, that line is the cut."
    )


# Reachable, and yet


def zero_gradient(node: str | None, op: Op | None, always: bool) -> Verdict:
    name = label(op) if op else node_label(node) if node else None
    if node is None:
        reason = "The gradients that arrive cancel out, or a hook sets them to zero."
        fix = "Check for a term that is added and subtracted again, and for hooks on the tensor."
    elif "Softmax" in node:
        reason = (
            f"{name} gives the same result whatever its input is: it runs over one element, or is "
            "saturated."
        )
        fix = "Take the softmax over all the scores, before selecting any, and check its dim."
    elif always:
        reason = f"Every path crosses {name}, whose derivative is zero everywhere."
        fix = (
            "Use a smooth stand-in such as sigmoid or tanh, or pass the gradient straight "
            "through with `x + (hard - x).detach()`."
        )
        if re.match("Normal|Bernoulli|Poisson|Uniform", node):
            fix = (
                "Draw the noise apart, as in `mean + std * torch.randn_like(std)`, or use "
                "rsample()."
            )
        elif re.match("Copy|Fill|Zero", node):
            fix = "This op overwrites the tensor. Write into another one, or add to it."
    elif re.search("Mul|[Mm]m|Convolution|Norm", node):
        reason = (
            f"The gradient turns to zeros at {name}, where the other factor is zero and gets no "
            "gradient either."
        )
        fix = (
            "Start one of the factors at values other than zero, and check masks and loss weights."
        )
    else:
        reason = f"On this batch, the gradient turns to zeros at {name}."
        fix = "Look at that op's inputs: they may be saturated, clamped, masked or never selected."
    return Verdict(Cause.ZERO_GRADIENT, reason, fix, op.site if op else Site(), name, "reachable")


def zeros_for_none(cut: Verdict) -> Verdict:
    note = (
        "A checkpoint or custom Function turns the missing gradient into zeros, so .grad is not "
        "None."
    )
    return dataclasses.replace(cut, cause=Cause.ZERO_GRADIENT, status="reachable").noting(note)


def non_leaf(maker: str, made: Op | None) -> Verdict:
    fix = "Call .retain_grad() on it before backward, or ask torch.autograd.grad for it."
    if maker in ("to()", "to_copy()", "type_as()"):
        fix = (
            "To train it, convert before wrapping: nn.Parameter(data.to(...)). To read its "
            "gradient, call .retain_grad()."
        )
    reason = f"It is the result of {maker}, not a leaf, so .backward() leaves its .grad as None."
    return Verdict(Cause.NON_LEAF, reason, fix, made.site if made else Site(), maker, "reachable")


def not_in_optimizer(registered: bool) -> Verdict:
    reason = "A gradient arrives, but no optimizer applies it."
    fix = (
        "Give it to the optimizer, building that after the last change to the model. If it is "
        "not meant to train, freeze it."
    )
    if not registered:
        reason += " The model has not registered it, so model.parameters() leaves it out."
        fix = (
            "Keep layers in nn.ModuleList or nn.ModuleDict and tensors in nn.Parameter, or pass "
            "it to the optimizer yourself. If it is not meant to train, freeze it."
        )
    return Verdict(Cause.NOT_IN_OPTIMIZER, reason, fix, status="reachable")


def crosses(node: str) -> str:
    if "Compiled" in node:
        return (
            f"Every path crosses a compiled region ({node}), which can hide a cut. To look inside, "
            "give audit() a function that runs the model."
        )
    return (
        f"Every path crosses a custom Function ({node}), whose backward may return None or zeros. "
        "verify=True asks the engine."
    )


def only_sometimes(reached: int, steps: int, miss: Verdict) -> str:
    return (
        f"Reached in only {reached} of {steps} steps; in the others: {miss.cause}{at(miss.site)}."
    )


WAITS_FOR_FACTOR = (
    "The gradient is zero for now, since another factor is zero. That factor gets a gradient, so "
    "this ends with the first step, as in LoRA."
)
INSIDE_CHECKPOINT = (
    "The gradient arrives through a reentrant checkpoint, so .backward() delivers it and "
    "autograd.grad does not."
)
STALE_ACCUMULATOR = (
    "Its dtype or device changed after the forward pass, so .backward() fills .grad and "
    "autograd.grad gives None."
)


# Loss terms


def constant_term(is_number: bool) -> Verdict:
    if is_number:
        reason = "The term is a Python number, not a tensor."
        return Verdict(Cause.LEFT_TORCH, reason, "Pass the tensor, without .item() or float().")
    reason = "The term is computed from no trainable parameter of the model."
    return Verdict(
        Cause.FROZEN,
        reason,
        "Compute it from the model's output, or unfreeze what it should train.",
    )


# Too little evidence


def undetermined(gap: str) -> Verdict:
    reason, fix = {
        "untraced": (
            "The graph has no path to it, and a cut leaves no mark there.",
            f"Trace the forward pass:\n{_RERUN}",
        ),
        "truncated": (
            "The trace stopped recording at max_ops, before it had the answer.",
            "Raise max_ops, or trace a shorter run.",
        ),
        "compiled": (
            "Part of the forward pass ran compiled, where no trace can see.",
            'Trace it under torch.compiler.set_stance("force_eager"), or give audit() a function '
            "to run.",
        ),
        "transform": (
            "Part of the forward pass ran inside a torch.func transform, where no trace can "
            "follow values.",
            "Trace the function once on its own, outside vmap or grad.",
        ),
        "kernel": (
            "The output reads memory that no op wrote, so some kernel ran outside torch, and may "
            "have read it.",
            "Wrap that kernel in a custom autograd.Function, with a backward.",
        ),
        "number": (
            "A value computed from it left torch, and there is no source file in which to follow "
            "it.",
            "Run the code from a file, or look at where .item(), .tolist() and .numpy() results "
            "go.",
        ),
        "uncut": (
            "Its values reach the output with no cut that the trace could see, yet the graph has "
            "no path.",
            "Look for in-place changes after the trace, and for extensions that compute outside "
            "autograd.",
        ),
    }.get(
        gap,
        (
            "The trace holds only part of the forward pass: some ran before it, after it or on "
            "another thread.",
            f"Trace all of it:\n{_RERUN}",
        ),
    )
    return Verdict(Cause.UNDETERMINED, reason, fix)


def hidden_by(what: str) -> Verdict:
    if what == "fsdp":
        reason = "FSDP computes with another tensor in its place."
        fix = "Pass the wrapped model itself, so that its parameters can be matched."
    else:
        reason = (
            "The graph holds a reentrant checkpoint, which has no edge to the tensors inside it."
        )
        fix = f"Pass use_reentrant=False, or trace the forward pass:\n{_RERUN}"
    return Verdict(Cause.UNDETERMINED, reason, fix, status="unknown")
