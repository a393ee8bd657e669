"""Verdicts on errors from autograd, and on a custom backward that returns a wrong gradient."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from gradwalk._debug.causes.rules.saved_tensors import HOW_TO_GET_LINES
from gradwalk._debug.causes.verdict import Verdict, at, label, node_label, places, site_of
from gradwalk._debug.evidence.faults import Fault
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.report.names import first_line
from gradwalk._walk.load import C

#: The fixes, keyed by a pattern for torch's error message. The first match wins.
_FIXES = {
    "Found dtype": "Cast the target to the prediction's dtype, as in `target.to(y.dtype)`.",
    "invalid gradient|incorrect number of gradients": "Return from backward one gradient for each "
    "argument of forward, in that argument's shape, or None for one that needs none.",
    "implement either the backward": "Give the Function a backward, or write it with plain ops.",
    "scalar outputs": "Reduce it to one number, as with .mean(), or pass `gradient=` to backward.",
    "ready twice|ready only once": "Pass use_reentrant=False to each checkpoint, and use every "
    "parameter only inside the forward pass of the DDP wrapper.",
    "[Ii]nference tensor": "Make it under torch.no_grad() in the place of inference_mode, or "
    ".clone() it outside that block.",
    "is a view and|view was created": "Write into the whole tensor by an index, in the place of "
    "this view of it. Or write into a .clone() of the view, and go on with that.",
    "leaf Variable": "Make a new tensor, as in `x = x + y`. To update a weight, write under "
    "torch.no_grad().",
}
_OTHERWISE = "Check the tensors that this line is given against what torch says."


def raised(error: BaseException, name: str | None, site: Site, sources: Sequence[Op]) -> Verdict:
    """Return the verdict for an error from autograd, with a fix chosen by torch's message.

    `site` is where the failing node was made, or where the failing op ran. `name` is that op's, and
    `sources` are the ops that made its tensors.
    """
    pattern = next((each for each in _FIXES if re.search(each, str(error))), "")
    fix = _FIXES.get(pattern, _OTHERWISE) if site.place or pattern else HOW_TO_GET_LINES
    made = dict.fromkeys(at(op.site) for op in sources if op.site.nearest != site.nearest)
    over_op = f" over {name}" if name else ""
    verdict = Verdict(
        Cause.MODIFIED_IN_PLACE if pattern == "leaf Variable" else Cause.AUTOGRAD_ERROR,
        f"Autograd raised{over_op}. torch says: {_first_sentence(error)}",
        fix,
        site,
        name,
        "unknown",
        notes=tuple(f"One of its tensors was made{where}." for where in made if where),
        raises=True,
    )
    culprits = [op for op in sources if op.inference and op.site.place]
    if culprits and "nference" in pattern:
        note = "This line made a tensor under inference_mode, and a later one used it with grad."
        return dataclasses.replace(
            verdict, site=site_of(culprits[0]), notes=(note,), places=places(used=site)
        )
    return verdict


def in_forward(verdict: Verdict) -> Verdict:
    """Mark a verdict as being about an error in the forward pass."""
    return dataclasses.replace(verdict, variant=Rule.RAISED_IN_FORWARD)


def in_own_backward(error: BaseException, name: str, line: Site, called: Site) -> Verdict:
    """Return the verdict for a custom Function whose Python backward has raised at `line`."""
    return Verdict(
        Cause.AUTOGRAD_ERROR,
        f"The backward of {name} raised on this line. It says: {_first_sentence(error)}",
        "Correct this line of backward, or write the Function with plain ops.",
        line,
        name,
        "unknown",
        places=places(used=called),
        raises=True,
    )


def loss_is_a_number(number: object, site: Site) -> Verdict:
    """Return the verdict for a call of backward() on a Python number."""
    return Verdict(
        Cause.LEFT_TORCH,
        f"This line calls backward() on a Python {type(number).__name__}, which has no graph. A "
        "sum over no terms is one, and so is the result of .item().",
        "Keep the loss a tensor. For a batch with no terms, skip the step, or return a zero that "
        "is computed from the output, as `output[:0].sum()` is.",
        site,
        status="unknown",
        raises=True,
    )


def _first_sentence(error: BaseException) -> str:
    """Return the error's first sentence. The rest is mostly advice, which the traceback shows."""
    return first_line(error).partition(": ")[2].partition(". ")[0].rstrip(".") + "."


def recomputed(first: Op, second: Op, in_value_alone: bool) -> Verdict:
    """Return the verdict for a checkpoint whose recomputation differs from its first run.

    `first` and `second` are the first ops at which the two runs differ.
    """
    how = f"{label(second)} gives other values than it did"
    if not in_value_alone:
        how = f"this line calls {label(second)} where it went on to {label(first)}"
    site = first.site if in_value_alone else second.site
    verdict = _recomputed(f"In a checkpoint's second run, {how} in the first.", site)
    is_elsewhere = first.site.place != site.place
    return dataclasses.replace(verdict, places=places(first=first.site) if is_elsewhere else ())


def recomputed_by_error(error: BaseException, node: Op | None) -> Verdict:
    """Return the verdict for a recomputation that differs, when only torch's error shows that.

    Either the two runs have the same ops, or they were not traced.
    """
    reason = (
        "A checkpoint's recomputation differs from its forward pass. torch says: "
        f"{_first_sentence(error)}"
    )
    return _recomputed(reason, site_of(node))


def _recomputed(reason: str, site: Site) -> Verdict:
    fix = (
        "Make the checkpointed code depend on its arguments alone: turn off a cache that it fills, "
        "and draw from torch's default generator, or draw outside and pass the result in."
    )
    return Verdict(Cause.RECOMPUTED_DIFFERENTLY, reason, fix, site, status="unknown", raises=True)


def wrong_gradient(name: str, argument: int, error: float, site: Site) -> Verdict:
    """Return the warning for a custom backward that disagrees with finite differences."""
    return Verdict(
        Cause.WRONG_GRADIENT,
        f"The backward of {name} is not the derivative of its forward. For argument {argument}, it "
        f"is off by {error:.0%} from central differences in float64.",
        "Derive that gradient again, and test it with torch.autograd.gradcheck. If it is a "
        "surrogate, end this line with `# gradwalk: ignore`.",
        site,
        f"{name}.apply()",
    )


def ignores_incoming(name: str, argument: int, site: Site) -> Verdict:
    """Return the warning for a custom backward that ignores the gradient that it is given."""
    return Verdict(
        Cause.WRONG_GRADIENT,
        f"The backward of {name} returns the same gradient for argument {argument}, whatever "
        "gradient it is given. So a loss weight, a loss scale or a mean after it has no effect.",
        "Multiply what backward returns by its incoming gradient.",
        site,
        f"{name}.apply()",
    )


_WITHOUT_CUDNN = "run the forward pass under `with torch.backends.cudnn.flags(enabled=False):`"

#: The fixes, keyed by a pattern for torch's name of the op with no derivative. The first one wins.
_FIXES_BY_OP = {
    "attention.*backward": "Run the forward pass under `with torch.nn.attention.sdpa_kernel("
    "SDPBackend.MATH):`, whose kernel can be differentiated twice.",
    "(cudnn|miopen)_rnn_backward": f"To differentiate it twice, {_WITHOUT_CUDNN}.",
    "mkldnn_rnn.*backward": "Run the forward pass under `with torch.backends.mkldnn.flags("
    "enabled=False):`.",
    "[cp]dist_backward": "Compute the distances with plain ops, as in "
    "`(a[:, None] - b).norm(dim=-1)`.",
    "embedding_bag.*backward": "Use nn.Embedding, and sum or average its rows.",
    "^a(cos|sin|tan)h": "Use the form that is not in place.",
    "^unique": "Take the indices from a detached tensor, with return_inverse=True, and gather the "
    "values from the tensor itself.",
    "floor_divide": "Its derivative would be zero. Detach its input, or pass the gradient straight "
    "through with `q = x / y; q + (q.floor() - q).detach()`.",
    "geqrf": "Use torch.linalg.qr.",
    "^once_differentiable": "Write that backward with differentiable ops, and drop the decorator.",
    "^compiled": "Run this part uncompiled: torch.compile gives no second derivatives.",
}


def no_derivative(fault: Fault) -> Verdict:
    """Return the verdict for a node that raises because its op has no (second) derivative."""
    obstacle = fault.obstacle
    op = fault.forward_op or fault.op
    lacking = _torchs_name(obstacle)
    is_second = fault.forward_op is not None or "backward" in lacking
    # For a second derivative, the op's own name is right only if it is the forward op.
    has_own_name = fault.forward_op is not None or not is_second
    name = label(op) if op and has_own_name else _display_name(lacking)
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        f"The graph leads here, but .backward() will raise on the way, at the {obstacle.node.name} "
        f"node: {name} has no {'second ' if is_second else ''}derivative.",
        _fix(lacking),
        site_of(op),
        name,
        "unknown",
        lacking,
        raises=True,
    )


def not_twice(op: Op | None) -> Verdict:
    """Return the verdict for an op whose backward ran with grad off despite create_graph=True."""
    name = label(op) if op else "a custom Function"
    is_compiled = op is not None and op.kind == C.OpKind.REGION
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        f"It feeds the output only through the backward of {name}, which runs with grad mode off "
        "even under create_graph=True, as one marked @once_differentiable does.",
        _fix("compiled" if is_compiled else "once_differentiable"),
        site_of(op),
        name,
        variant="not-twice",
    )


def in_eval_mode(fault: Fault | None) -> Verdict:
    """Return the verdict for a cuDNN RNN that ran in eval mode, and so cannot run backward."""
    op = fault.op if fault else None
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        "This RNN ran on cuDNN in eval mode, which keeps nothing for backward, so .backward() will "
        "raise.",
        "Call .train() on the RNN before the forward pass, with its dropout at 0 if that must stay "
        f"off. Or {_WITHOUT_CUDNN}.",
        site_of(op),
        label(op) if op else "cudnn_rnn()",
        status="unknown",
        variant="in eval mode",
        raises=True,
    )


def by_error_alone(error: str) -> Verdict:
    """Return the verdict for a missing derivative, when only torch's error shows it.

    The graph shows no such node, so a checkpoint or a custom Function must be hiding it.
    """
    lacking = _name_in(error) or "an op"
    reason = f"backward raised, since {_display_name(lacking)} cannot be differentiated here."
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        reason,
        _fix(lacking),
        status="unknown",
        variant=lacking,
        raises=True,
    )


def _name_in(error: str) -> str | None:
    """Return the name of the op that an error says has no derivative, or None."""
    if "once_differentiable" in error:
        return "once_differentiable backward"
    found = re.search(r"derivative for '?(?:aten::)?_?([\w:]+)", error)
    return found[1] if found else None


def _torchs_name(obstacle: C.Obstacle) -> str:
    """Return torch's name for the op that has no derivative, for look-up in _FIXES_BY_OP."""
    if obstacle.node.role is not None:
        return "compiled backward"
    return _name_in(obstacle.error) or node_label(obstacle.node.name).removesuffix("()")


def _display_name(lacking: str) -> str:
    """Return what a message calls the op that has no derivative, given torch's name for it."""
    words = {
        "once_differentiable backward": "a Function that is marked @once_differentiable",
        "compiled backward": "a compiled region",
        "an op": "an op",
    }
    return words.get(lacking) or f"{lacking.removesuffix('_backward')}()"


def _fix(lacking: str) -> str:
    """Return the fix for an op that has no derivative, given torch's name for it."""
    fixes = (fix for pattern, fix in _FIXES_BY_OP.items() if re.search(pattern, lacking))
    return next(fixes, "Use an op that has a derivative in its place, or detach that op's inputs.")
