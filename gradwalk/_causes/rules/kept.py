"""The graphs of earlier steps stay alive."""

from __future__ import annotations

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.trace import Site
from gradwalk._report.finding import Cause
from gradwalk._report.names import counted, in_bytes


def kept(name: str, site: Site, is_container: bool, nodes: int, size: int, steps: int) -> Verdict:
    """`nodes` and `size`, in bytes, are what that many steps have added."""
    growth = counted(nodes, "node") + (f" and {in_bytes(size)} of tensors" if size > 0 else "")
    if is_container:
        how = "collects tensors that still have their graphs"
        fix = "Store `tensor.detach()`, or `loss.item()` for a number."
    else:
        how = "is computed from itself and from a tensor that has a graph"
        fix = "Put .detach() on the tensor that goes into it, or use .item() for a number."
    reason = (
        f"`{name}` {how}, so the graph of every earlier step stays alive. It grows by {growth} "
        + ("at each step." if steps == 1 else f"in {steps:,} steps.")
    )
    return Verdict(Cause.KEPT_GRAPH, reason, fix, site, variant=name)


def unused(name: str, site: Site, nodes: int, size: int) -> Verdict:
    """`nodes` and `size`, in bytes, are what it held when it was found."""
    held = counted(nodes, "node") + (f" and {in_bytes(size)} of saved tensors" if size else "")
    reason = (
        f"`{name}` keeps the graph of one forward pass after another, and no backward pass uses "
        f"them. It was found at {held}, and still growing."
    )
    fix = "Run this loop under `torch.no_grad()`, or put .detach() on what is kept."
    return Verdict(Cause.KEPT_GRAPH, reason, fix, site, variant=name)
