"""Verdicts on values that pass through an op which hands no gradient back."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterable
from types import CodeType

import torch

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.rules import unknown, zeros
from gradwalk._debug.causes.verdict import Cut, Verdict, label, node_label, site_of
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op
from gradwalk._debug.report.finding import Cause
from gradwalk._walk.load import C

#: The call that has a backward, keyed by a pattern for torch's name of the collective.
_WITH_BACKWARD = {
    "allgather_$": "all_gather(local)",
    "allgather": "all_gather(local), joined with torch.cat",
    "allreduce": "all_reduce(local)",
    "alltoall_base": "all_to_all_single(output, local)",
    "alltoall": "all_to_all(outputs, inputs)",
    "reduce_scatter": "reduce_scatter(output, chunks), where `chunks` has one tensor for each rank",
    "^reduce": "reduce(local, dst)",
    # On gloo, the backward of gather() returns garbage for a gradient that is not contiguous.
    "^gather": "all_gather(local)",
    "^scatter": "scatter(chunks, src)",
    "^broadcast": "broadcast(local, src)",
}
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne", "greater", "less")
_CASTS = ("to", "to_copy", "type_as", "copy")
_SELECTIONS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "multinomial")
_LOOK_UPS = r"embedding(_bag)?|index(_select)?|gather|take(_along_dim)?|one_hot"
_TAKE_TARGETS = r"cross_entropy_loss|nll_loss\w*"


def engine_brought_none(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input that the graph leads to, but to which a real backward pass brought None."""
    observed = case.observed
    if not (observed and observed.gradient == "none" and case.facts.fed and case.arrives):
        return None
    if observed.ended_at is None:
        return unknown.no_cut_seen()
    if observed.ended_at.role == C.FunctionRole.COMPILED:
        return unknown.in_compiled_code()
    if observed.ended_at.role == C.FunctionRole.REENTRANT:
        # A reentrant checkpoint only hands on what the ops inside it gave, so the cause is there.
        is_compiled = case.gap == C.TraceGap.COMPILED
        verdict = cuts.first(case) or zeros.suspect(case)
        if verdict:
            return verdict
        return unknown.in_compiled_code() if is_compiled else unknown.no_cut_seen()
    return _returns_none(observed.ended_at, case.op_of(observed.ended_at))


def edge_carries_nothing(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input behind an edge along which the engine is known to send nothing."""
    node, history = case.facts.dropper, case.history
    # A foreach op passes each element's gradient to that element alone, which is no fault.
    if node is None or (node.routes_by_element and not (history and history.has_uncut_path)):
        return None
    op = case.op_of(node)
    if node.has_derivative or (op and op.kind == C.OpKind.COLLECTIVE):
        return _returns_none(node, op)
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        f"Every path crosses an operator with no autograd formula ({node.name}), which passes "
        "nothing on.",
        "Give the operator a backward with torch.library.register_autograd, or use one that "
        "has it.",
        site_of(op),
        label(op) if op else node_label(node.name),
        variant="no-formula",
    )


def _returns_none(node: C.NodeInfo, op: Op | None) -> Verdict:
    """Return the verdict for a node whose backward returns None for the input."""
    if op and op.kind == C.OpKind.COLLECTIVE:
        reason = f"Every path crosses {_collective(op)}."
        fix = _fix_for_collective(op)
        return Verdict(Cause.NON_DIFFERENTIABLE, reason, fix, op.site, label(op), variant=op.name)
    name = label(op) if op else node_label(node.name)
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        f"The backward of {name} returns None for it ({node.name}).",
        "Return a gradient for this argument from backward, or use an output that depends on it.",
        site_of(op),
        name,
        variant="returns-none",
    )


def sampled(cut: Cut) -> Verdict | None:
    """Explain a cut inside the sample() of a torch distribution."""
    site = cut.op.site
    if not (site.called("sample", "distributions") or site.called("sample_n", "distributions")):
        return None
    families = r"categorical|bernoulli|nomial|poisson|geometric|mixture"
    variant, fix = "rsample", "Call rsample() in the place of sample()."
    if any(re.search(rf"({families})\w*\.py$", code.co_filename) for code in site.plumbing):
        variant = "log-prob"
        fix = (
            "This distribution has no rsample(). Put its log_prob(sample) into the loss, or draw "
            "with F.gumbel_softmax(logits, hard=True)."
        )
    through = "sample(), which carries no gradient"
    verdict = cut.verdict(Cause.NON_DIFFERENTIABLE, through, fix, variant)
    return dataclasses.replace(verdict, op="sample()")


def collective(cut: Cut) -> Verdict | None:
    """Explain a cut by a torch.distributed collective, which autograd does not follow."""
    op = cut.op
    if op.kind != C.OpKind.COLLECTIVE:
        return None
    verdict = cut.verdict(
        Cause.NON_DIFFERENTIABLE, _collective(op), _fix_for_collective(op), op.name
    )
    return dataclasses.replace(verdict, suits_caller=True)


def collective_in_place(op: Op) -> Verdict:
    """Return the warning for a collective that changes a tensor in place, unseen by autograd."""
    reason = (
        f"The loss is computed from the result of {_collective(op)}. Autograd takes the tensor for "
        "unchanged, so the other ranks' part of the gradient is lost."
    )
    return Verdict(Cause.NON_DIFFERENTIABLE, reason, _fix_for_collective(op), op.site, label(op))


def _collective(op: Op) -> str:
    """Return the words that describe a collective in a reason."""
    name = f"{op.site.plumbing[-1].co_name}()" if op.site.plumbing else label(op)
    return f"a collective, {name}, which autograd does not follow"


def _fix_for_collective(op: Op) -> str:
    """Return a fix that names the differentiable form of the collective, if torch has one."""
    call = next((c for pattern, c in _WITH_BACKWARD.items() if re.search(pattern, op.name)), None)
    if call is None:
        return "Do the exchange in a custom autograd.Function that sends the gradient back."
    return f"Use the result of torch.distributed.nn.functional.{call}, which has a backward."


def discrete(cut: Cut) -> Verdict | None:
    """Explain a cut by an ordinary op that has no derivative, such as argmax() or a comparison."""
    return _without_derivative(cut, cut.op) if _is_ordinary(cut.op) else None


def _is_ordinary(op: Op) -> bool:
    """Return whether the op computes a result. set_() does not: it only takes over a storage.

    The storage comes without its history, so that cut is explained as a detach.
    """
    return op.computes and op.name != "set_"


def detached_to_discrete(cut: Cut) -> Verdict | None:
    """Explain a cut such as `h.detach().argmax()`, where removing the detach would not help."""
    for op in cut.line[1:2]:
        if op.is_cut and op.is_discrete and _is_ordinary(op):
            return _without_derivative(cut, op)
    return None


def _without_derivative(cut: Cut, op: Op) -> Verdict:
    """Return the verdict for an op that made no edge in the graph, though grad mode was on.

    If the op had a derivative, the graph should have recorded it.
    """
    name = op.name.strip("_")
    if op.is_discrete:
        variant, through, fix = _made_discrete(cut, op, name)
    elif op.name == "_values":
        variant, through, fix = "values", "_values(), which detaches", "Use .coalesce().values()."
    elif name.startswith("quantize"):
        variant, through = "quantized", f"{label(op)}, which stores integers"
        fix = "While training, use a fake one, such as torch.fake_quantize_per_tensor_affine()."
    elif has_derivative(op.name):
        return unknown.not_recorded(op)
    else:
        variant, through, fix = "other", f"{label(op)}, which has no derivative", _SMOOTH_OP
    return cut.verdict(Cause.NON_DIFFERENTIABLE, through, fix, variant, op=op)


_SMOOTH_OP = "Use a smooth op in its place, or write a custom autograd.Function with a backward."


def _made_discrete(cut: Cut, op: Op, name: str) -> tuple[str, str, str]:
    """Return the variant, what the values pass through, and the fix, for a discrete result."""
    if name in _COMPARISONS or (name in _CASTS and op.is_boolean):
        fix = (
            "Train on the values from before the comparison, or on a smooth form such as "
            "torch.sigmoid(k * (a - b)), and keep the hard one for metrics."
        )
        return "comparison", f"a comparison, {label(op)}", fix
    reader = _reader_of_integers(cut, op)
    is_looked_up = reader is not None and re.fullmatch(_LOOK_UPS, reader.name)
    if name in _SELECTIONS:
        fix = (
            "Use the scores and not the indices: give the logits to the loss, weight by softmax, "
            "or draw with F.gumbel_softmax(logits, hard=True)."
        )
        if reader and reader.name.startswith("embedding"):
            fix = (
                "Mix the rows in the place of looking one up: "
                "`F.gumbel_softmax(logits, hard=True) @ embedding.weight`."
            )
        return "indices", f"the indices that {label(op)} returns", fix
    if name not in _CASTS:
        return "integers", f"{label(op)}, whose result is integer or boolean", _SMOOTH_OP
    if reader and is_looked_up:
        fix = (
            "Indices have no gradient. Differentiate what is looked up, such as the embedding's "
            "output, or interpolate between the two nearest rows with float weights."
        )
        return "index", f"a cast to the indices for {label(reader)}", fix
    if reader and re.fullmatch(_TAKE_TARGETS, reader.name):
        fix = "Give cross_entropy() class probabilities as its target, in floating point."
        return "target", f"a cast to the integers that {label(reader)} takes", fix
    fix = (
        "Stay in floating point. To round and still train, use `x + (x.round() - x).detach()` in "
        "the place of the cast and of any rounding before it."
    )
    return "cast", "a cast to an integer or boolean type", fix


def only_looks_up(cut: Cut) -> bool:
    """Return whether the cut only makes indices for a look-up. Nobody expects their gradient."""
    reader = _reader_of_integers(cut, cut.op) if cut.op.is_discrete else None
    if cut.op.is_boolean or reader is None or reader.name == "one_hot":
        return False
    return bool(re.fullmatch(_LOOK_UPS, reader.name))


def _reader_of_integers(cut: Cut, op: Op) -> Op | None:
    """Return the op that turns the integers from `op` back into floats, or into a one-hot table."""
    later = (each for each in cut.path if each.number > op.number)
    return next((each for each in later if not each.is_discrete or each.name == "one_hot"), None)


def has_derivative(op: str) -> bool:
    """Return whether an aten op has a derivative formula, or is composed of other ops."""
    node = "".join(map(str.capitalize, op.split("_"))) + "Backward0"
    if hasattr(torch._C._functions, node):
        return True
    overloads: list[str] = getattr(getattr(torch.ops.aten, op, None), "overloads", list)()
    names = (f"aten::{op}.{each}".removesuffix(".default") for each in overloads)
    return any(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        for name in names
    )


def marks_non_differentiable(call: Op, inner_ops: Iterable[Op]) -> bool:
    """Return whether the custom Function of this call uses ctx.mark_non_differentiable.

    The trace has only the Function's name. If several classes share that name, the one whose code
    ran `inner_ops` is taken.
    """
    classes: list[type] = [torch.autograd.Function]
    for each in classes:  # The list grows as it is read, and so comes to hold every subclass.
        classes += each.__subclasses__()
    named = [_forward_code(each) for each in classes if each.__name__ == call.name]
    lines = {(op.site.nearest.file, op.site.nearest.line) for op in inner_ops if op.site.nearest}
    ran = [codes for codes in named if not lines.isdisjoint(_lines_of(codes))] or named
    return bool(ran) and all(
        any("mark_non_differentiable" in code.co_names for code in codes) for codes in ran
    )


def _forward_code(function: type) -> list[CodeType]:
    """Return the code objects of a Function's forward and setup_context."""
    methods = (inspect.unwrap(getattr(function, name)) for name in ("forward", "setup_context"))
    return [method.__code__ for method in methods if hasattr(method, "__code__")]


def _lines_of(codes: list[CodeType]) -> set[tuple[str, int | None]]:
    """Return the (file, line) pairs that these code objects cover."""
    return {(code.co_filename, line) for code in codes for *_, line in code.co_lines()}
