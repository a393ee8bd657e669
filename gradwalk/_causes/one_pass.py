"""All that `explain` and `audit` say of the backward pass that would follow."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradwalk._causes import failures
from gradwalk._causes.findings import Draft
from gradwalk._causes.idle_terms import IdleTerms
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import faults
from gradwalk._evidence.case import Evidence
from gradwalk._evidence.finite import FiniteCheck, Origin
from gradwalk._evidence.trace import Recording
from gradwalk._extension.load import C
from gradwalk._torch import flags


def with_failures(
    draft: Draft, evidence: Evidence, verdicts: Sequence[Verdict], demand: C.Demand
) -> list[Verdict]:
    """Adds what would go wrong in the pass to the draft, and returns the verdicts, revised."""
    found = failures.of_origins(_origins(evidence), evidence.subjects)
    obstacles = C.Obstacles(evidence.outputs, evidence.inputs, demand)
    names = faults.TensorNames(evidence.subjects, evidence.models)
    # To ask about a loss after its own backward() is ordinary use.
    listed = faults.find(obstacles, evidence.recorder, names, spares_own_pass=not evidence.whole)
    # What the engine has just run through is no obstacle, whatever a custom Function saves.
    found += failures.of_faults(
        fault
        for fault in listed
        if fault.obstacle.is_certain and not any(verdicts[i].verified for i in fault.inputs)
    )
    if not listed and failures.kind_of_error(evidence.engine_error) not in (None, "FREED"):
        found.append(failures.Failure(failures.of_error_alone(evidence.engine_error)))
    draft.failures += [failure.verdict for failure in found]
    return failures.applied(found, verdicts)


def _origins(evidence: Evidence) -> list[Origin]:
    if evidence.origins is not None or not evidence.checked_values:
        return evidence.origins or []
    check = FiniteCheck(evidence.graph, evidence.outputs, evidence.recorder, False, True)
    batch = flags.Batch()
    check.finish(batch)
    batch.read()
    return check.origins([])


def warn_of_idle_terms(draft: Draft, evidence: Evidence, applied: list[int]) -> None:
    """Only a number can be a loss; the sums in any other output are part of the model."""
    losses = [each for each in evidence.outputs if isinstance(each, Tensor) and each.dim() <= 1]
    losses = [loss for loss in losses if not loss.is_nested and loss.numel() == 1]
    if evidence.recorder is not None and losses:
        recording = Recording(evidence.recorder, [*losses], evidence.inputs)
        draft.warnings += IdleTerms().find(recording, applied)
