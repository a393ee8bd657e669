"""Tell why a backward pass of a loop raised."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from gradwalk._causes import failures
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import faults
from gradwalk._evidence.arguments import find_endpoints
from gradwalk._evidence.faults import Fault
from gradwalk._extension.load import C
from gradwalk._torch.patches import BackwardCall
from gradwalk._watch.program import Program


def foresee(call: BackwardCall, recorders: Sequence[C.Recorder], program: Program) -> list[Fault]:
    """Call before the pass, since one that fails frees nodes too."""
    inputs = find_endpoints(call.inputs)
    demand = C.Demand.FILLING_INPUTS if call.fills_grad else C.Demand.GRAD_OF_INPUTS
    try:
        obstacles = C.Obstacles(
            find_endpoints(call.outputs), inputs, demand if inputs else C.Demand.EVERYTHING
        )
    except ValueError:  # inside a transform, which hides the graph
        return []
    if not obstacles:
        return []
    # The trace may have started again since the forward pass, so the one that knows most counts.
    names = faults.TensorNames((), program.live_models())
    views = [faults.find(obstacles, recorder, names) for recorder in recorders]
    best = max(views, key=lambda view: sum(bool(f.write or f.reuse) for f in view), default=None)
    return faults.find(obstacles, None, names) if best is None else best


def diagnose(
    error: BaseException,
    call: BackwardCall,
    foreseen: Sequence[Fault],
    recorders: Sequence[C.Recorder],
    program: Program,
) -> list[Verdict]:
    """All that stands in the pass's way; none if it raised for some other reason."""
    kind = failures.kind_of_error(error)
    if kind is None:
        return []

    def of_this_kind(listed: Sequence[Fault]) -> list[Fault]:
        return [fault for fault in listed if fault.obstacle.kind.name == kind]

    found = [fault for fault in foreseen if fault.obstacle.is_certain]
    if not of_this_kind(found):
        # A Function did read its freed tensors; or the watch rested, or a hook wrote in the pass.
        found += of_this_kind(foreseen if kind == "FREED" else foresee(call, recorders, program))
    verdicts = [failure.verdict for failure in failures.of_faults(found)]
    if not of_this_kind(found):
        verdicts.append(failures.of_error_alone(error))
    step = program.next_step(C.GraphQuery(find_endpoints(call.outputs)).leaves())
    return [dataclasses.replace(verdict, step=step) for verdict in verdicts]
