"""Any error of autograd's: where the failing node or op is, and where its tensors were made."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from gradwalk._causes.rules.in_place import HOW_TO_GET_LINES
from gradwalk._causes.verdict import Verdict, at, label, places, site_of
from gradwalk._evidence.trace import Op, Site
from gradwalk._report.errors import first_line
from gradwalk._report.finding import Cause

#: By a pattern for torch's words. The first match wins.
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
    "leaf Variable": "Make a new tensor, as in `x = x + y`. To update a weight, write under "
    "torch.no_grad().",
}
_OTHERWISE = "Check the tensors that this line is given against what torch says."


def raised(error: BaseException, name: str | None, site: Site, sources: Sequence[Op]) -> Verdict:
    """`site` is where the failing node was made, or where the failing op ran."""
    pattern = next((each for each in _FIXES if re.search(each, str(error))), "")
    fix = _FIXES.get(pattern, _OTHERWISE) if site.place or pattern else HOW_TO_GET_LINES
    made = dict.fromkeys(at(op.site) for op in sources if op.site.nearest != site.nearest)
    verdict = Verdict(
        Cause.MODIFIED_IN_PLACE if pattern == "leaf Variable" else Cause.AUTOGRAD_ERROR,
        f"Autograd raised{f' over {name}' if name else ''}. torch says: {_said(error)}",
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


def _said(error: BaseException) -> str:
    """Its first sentence. The rest is mostly advice, which the traceback shows."""
    return first_line(error).partition(": ")[2].partition(". ")[0].rstrip(".") + "."


def recomputed(first: Op, second: Op, in_value_alone: bool) -> Verdict:
    """The first ops at which a checkpoint's two runs part."""
    how = f"{label(second)} gives other values than it did"
    if not in_value_alone:
        how = f"this line calls {label(second)} where it went on to {label(first)}"
    verdict = _recomputed(f"In a checkpoint's second run, {how} in the first.", second.site)
    is_elsewhere = first.site.place != second.site.place
    return dataclasses.replace(verdict, places=places(first=first.site) if is_elsewhere else ())


def recomputed_by_error(error: BaseException, node: Op | None) -> Verdict:
    """The two runs have the same ops, or were not traced."""
    reason = f"A checkpoint's second run is not its first. torch says: {_said(error)}"
    return _recomputed(reason, site_of(node))


def _recomputed(reason: str, site: Site) -> Verdict:
    fix = (
        "Make the checkpointed code depend on its arguments alone: turn off a cache that it fills, "
        "and draw from torch's default generator, or draw outside and pass the result in."
    )
    return Verdict(Cause.RECOMPUTED_DIFFERENTLY, reason, fix, site, status="unknown", raises=True)


def wrong_gradient(name: str, argument: int, error: float, site: Site) -> Verdict:
    return Verdict(
        Cause.WRONG_GRADIENT,
        f"The backward of {name} is not the derivative of its forward. For argument {argument}, it "
        f"is off by {error:.0%} from central differences in float64.",
        "Derive that gradient again, and test it with torch.autograd.gradcheck. If it is a "
        "surrogate, end this line with `# gradwalk: ignore`.",
        site,
        f"{name}.apply()",
    )
