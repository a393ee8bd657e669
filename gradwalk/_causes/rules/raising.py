"""backward comes to a node that cannot compute its derivative."""

from __future__ import annotations

import re

from gradwalk._causes.verdict import Verdict, label, node_label, site_of
from gradwalk._evidence.faults import Fault
from gradwalk._evidence.trace import Op
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

_WITHOUT_CUDNN = "run the forward pass under `with torch.backends.cudnn.flags(enabled=False):`"

#: By a pattern for torch's name of the op that has no derivative. The first match wins.
_FIXES = {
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
    obstacle = fault.obstacle
    op = fault.forward_op or fault.op
    lacking = _torchs_name(obstacle)
    is_second = fault.forward_op is not None or "backward" in lacking
    name = label(op) if op and (fault.forward_op or not is_second) else _spelt(lacking)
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
    """The op's backward ran with grad mode off, in a pass that had create_graph=True."""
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
    op = fault.op if fault else None
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        "This RNN ran on cuDNN in eval mode, which keeps nothing for backward, so .backward() will "
        "raise.",
        "Call .train() on the RNN before the forward pass, with its dropout at 0 if that must stay "
        f"off. Or {_WITHOUT_CUDNN}.",
        site_of(op),
        label(op) if op else "cudnn_rnn()",
        "unknown",
        "in eval mode",
        raises=True,
    )


def by_error_alone(error: str) -> Verdict:
    """The graph shows no such node, so it is one that a checkpoint or a Function hides."""
    lacking = _name_in(error) or "an op"
    reason = f"backward raised, since {_spelt(lacking)} cannot be differentiated here."
    return Verdict(
        Cause.NON_DIFFERENTIABLE,
        reason,
        _fix(lacking),
        status="unknown",
        variant=lacking,
        raises=True,
    )


def _name_in(error: str) -> str | None:
    if "once_differentiable" in error:
        return "once_differentiable backward"
    found = re.search(r"derivative for '?(?:aten::)?_?([\w:]+)", error)
    return found[1] if found else None


def _torchs_name(obstacle: C.Obstacle) -> str:
    if obstacle.node.role is not None:
        return "compiled backward"
    return _name_in(obstacle.error) or node_label(obstacle.node.name).removesuffix("()")


def _spelt(lacking: str) -> str:
    words = {
        "once_differentiable backward": "a Function that is marked @once_differentiable",
        "compiled backward": "a compiled region",
        "an op": "an op",
    }
    return words.get(lacking) or f"{lacking.removesuffix('_backward')}()"


def _fix(lacking: str) -> str:
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, lacking))
    return next(fixes, "Use an op that has a derivative in its place, or detach that op's inputs.")
