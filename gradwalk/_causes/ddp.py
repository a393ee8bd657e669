"""Does DDP need find_unused_parameters for this batch?"""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.subjects import Subject
from gradwalk._frameworks.ddp import averaged_by, wrappers_in
from gradwalk._report.names import counted


def advice(model: nn.Module, parameters: list[Subject], verdicts: Sequence[Verdict]) -> list[str]:
    ddp = next(iter(wrappers_in(model)), None)
    if ddp is None:
        return []
    waited_for = averaged_by(ddp)
    statuses = [
        v.status for s, v in zip(parameters, verdicts, strict=False) if id(s.held) in waited_for
    ]
    setting = f"It is {'on' if ddp.find_unused_parameters else 'off'}."
    if ddp.static_graph:
        setting += " With static_graph, DDP does without it while every batch uses the same ones."
    if missed := statuses.count("unreachable"):
        return [
            "DDP: this batch needs find_unused_parameters=True, for "
            f"{counted(missed, 'parameter')}. {setting}"
        ]
    if "unknown" in statuses:
        return [f"DDP: whether this batch needs find_unused_parameters=True is unknown. {setting}"]
    return [f"DDP: this batch does not need find_unused_parameters. {setting}"]
