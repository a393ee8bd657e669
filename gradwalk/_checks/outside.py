"""Mention what the loss reaches, and the report does not count. The finders see it."""

from __future__ import annotations

import dataclasses

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import unapplied
from gradwalk._checks.check import Check
from gradwalk._log.log import Log
from gradwalk._log.records import Sighting


@dataclasses.dataclass(frozen=True)
class Outside(Sighting):
    name: str  # of a model; a tensor is described
    is_model: bool


class Outsiders(Check):
    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        counted = {model.label for model in log.models.values()}
        if models := sorted({o.name for o in log.seen(Outside) if o.is_model} - counted):
            draft.notes.append(unapplied.outside_models(models))
        tensors = [each.name for each in log.seen(Outside) if not each.is_model]
        draft.notes += map(unapplied.outside_tensor, tensors[:1])
