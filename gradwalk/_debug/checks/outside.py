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
    """The loss reaches a model or a tensor that is not among the weights being judged."""

    name: str  # the name of a model, or a description of a tensor
    is_model: bool


class Outsiders(Check):
    """Adds notes on the models and tensors that the session's finder has logged as Outside."""

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        counted = {model.label for model in log.models.values()}
        models = sorted({each.name for each in log.seen(Outside) if each.is_model} - counted)
        if models:
            draft.notes.append(updates.outside_models(models))
        tensors = [each.name for each in log.seen(Outside) if not each.is_model]
        if tensors:
            draft.notes.append(updates.outside_tensor(tensors[0]))


@dataclasses.dataclass(frozen=True)
class FrozenGroup(LogEntry):
    """No tensor in one of an optimizer's parameter groups requires grad."""

    weights: tuple[int, ...]


class FrozenGroups(Check):
    """Warns of an optimizer's parameter group in which every weight is frozen."""

    def before_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        """Log each of the optimizer's groups in which nothing requires grad."""
        for group in step.optimizer.param_groups:
            if not any(tensor.requires_grad for tensor in group["params"]):
                weights = filter(None, map(self.loop.roster.weight_of, group["params"]))
                yield FrozenGroup(
                    tuple(w.number for w in weights if w.holding is not Holding.MASTER)
                )

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Warn of each logged group whose weights all have the verdict that they are frozen."""
        for group in log.seen(FrozenGroup):
            own = [log.weights[n].record.identity for n in group.weights if n in log.weights]
            verdicts = list(map(draft.verdict_on, own))
            if not all(verdict and verdict.cause is Cause.FROZEN for verdict in verdicts):
                continue
            if names := draft.summary(own):
                assert verdicts[0] is not None
                draft.warnings.append(frozen.in_idle_optimizer_group(verdicts[0], names))
