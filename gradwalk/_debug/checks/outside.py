"""Mention what lies outside the training: a model in no optimizer, or a group that is frozen."""

import dataclasses
from collections.abc import Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import frozen, updates
from gradwalk._debug.checks.check import Check, OptimizerStep
from gradwalk._debug.log.log import Holding, Log, LogEntry
from gradwalk._debug.report.finding import Cause


@dataclasses.dataclass(frozen=True)
class Outside(LogEntry):
    name: str  # of a model; a tensor is described
    is_model: bool


class Outsiders(Check):
    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        counted = {model.label for model in log.models.values()}
        if models := sorted({o.name for o in log.seen(Outside) if o.is_model} - counted):
            draft.notes.append(updates.outside_models(models))
        tensors = [each.name for each in log.seen(Outside) if not each.is_model]
        draft.notes += map(updates.outside_tensor, tensors[:1])


@dataclasses.dataclass(frozen=True)
class FrozenGroup(LogEntry):
    weights: tuple[int, ...]


class FrozenGroups(Check):
    def before_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        for group in step.optimizer.param_groups:
            if not any(tensor.requires_grad for tensor in group["params"]):
                weights = filter(None, map(self.loop.roster.weight_of, group["params"]))
                yield FrozenGroup(
                    tuple(w.number for w in weights if w.holding is not Holding.MASTER)
                )

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        for group in log.seen(FrozenGroup):
            own = [log.weights[n].record.identity for n in group.weights if n in log.weights]
            verdicts = list(map(draft.verdict_on, own))
            if all(v and v.cause is Cause.FROZEN for v in verdicts) and (
                names := draft.summary(own)
            ):
                assert verdicts[0] is not None
                draft.warnings.append(frozen.in_idle_optimizer_group(verdicts[0], names))
