"""Warn of a parameter group that holds nothing trainable: why make one, unless to train it?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import frozen
from gradwalk._checks.check import Check, Step
from gradwalk._log.log import Log
from gradwalk._log.records import Holding, Sighting
from gradwalk._report.finding import Cause


@dataclasses.dataclass(frozen=True)
class FrozenGroup(Sighting):
    weights: tuple[int, ...]


class FrozenGroups(Check):
    def before_step(self, step: Step) -> Iterator[Sighting]:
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
