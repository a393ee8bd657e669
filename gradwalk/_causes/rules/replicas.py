"""Replicas of a weight that were equal differ after a step."""

from __future__ import annotations

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.trace import Site
from gradwalk._report.finding import Cause

_DIFFER = "The replicas on different ranks were equal, and now differ."


def _diverged(variant: str, why: str, fix: str, site: Site) -> Verdict:
    return Verdict(Cause.RANKS_DIVERGED, f"{_DIFFER} {why}", fix, site, None, "reachable", variant)


def around_ddp(call: Site) -> Verdict:
    why = "This line calls the module inside DDP, so no gradient is averaged."
    fix = "Call the DDP wrapper itself, and move any other method's work into forward()."
    return _diverged("around-ddp", why, fix, call)


def never_synced(no_sync: Site) -> Verdict:
    why = "The step's last forward pass ran under this no_sync(), so no gradient is averaged."
    fix = "Run the last micro-batch of each step, forward and backward, outside no_sync()."
    return _diverged("no-sync", why, fix, no_sync)


def stepped_apart(step: Site) -> Verdict:
    why = "They should have had the same gradient, and this step moved them apart."
    fix = (
        "Clip, scale and clear their gradients alike on every rank, and give each the same rate "
        "and optimizer state."
    )
    return _diverged("step", why, fix, step)
