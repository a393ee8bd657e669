"""Does an optimizer apply each gradient, and does the model still have what the optimizers hold?"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import frozen, stand_ins, unapplied
from gradwalk._causes.verdict import Verdict
from gradwalk._evidence import optimizers
from gradwalk._evidence.arguments import requires_grad
from gradwalk._evidence.case import Evidence


def judge(
    draft: Draft,
    model: nn.Module,
    given: Sequence[Optimizer],
    evidence: Evidence,
    verdicts: list[Verdict],
    parameter_count: int,
) -> None:
    """Adds the verdicts to the draft, revised. The subjects after the parameters are strays."""
    judged = list(zip(evidence.subjects, verdicts, strict=True))
    parameters, strays = judged[:parameter_count], judged[parameter_count:]
    held = optimizers.held_ids(*given)
    leaves = optimizers.other_leaves(evidence.graph, evidence.subjects)
    names = optimizers.attribute_names(model) if leaves or strays else {}

    for subject, verdict in parameters:
        is_unapplied = verdict.is_sound and id(subject.held) not in held
        draft.add(subject, unapplied.not_held() if is_unapplied else verdict)
    has_unheld = any(id(s.held) not in held and requires_grad(s.value) for s, _ in parameters)
    for subject, verdict in strays:
        if verdict.is_sound:
            continue  # another model's, or the loss's own
        is_attribute = id(subject.value) in names
        subject.name = names.get(id(subject.value), subject.name)
        draft.add(subject, verdict if is_attribute else stand_ins.as_orphan(verdict, has_unheld))
    loose, notes = unapplied.unregistered(leaves, names)
    for subject, verdict in loose:
        draft.add(subject, verdict)
    draft.notes += notes

    by_id = {id(subject.held): (subject, verdict) for subject, verdict in parameters}
    for group in (group for each in given for group in optimizers.frozen_groups(each)):
        if own := [by_id[id(tensor)] for tensor in group if id(tensor) in by_id]:
            warning = functools.partial(frozen.in_idle_optimizer_group, own[0][1])
            draft.warn([subject for subject, _ in own], warning)
