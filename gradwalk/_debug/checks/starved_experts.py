"""Warn of the experts in a stacked weight that get a gradient of zeros at every step."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import zeros
from gradwalk._debug.checks.check import BackwardPass, Check, Loop, OptimizerStep
from gradwalk._debug.clock import is_milestone
from gradwalk._debug.log.log import Log, LogEntry
from gradwalk._debug.log.weight import Weight, grad_of
from gradwalk._walk.load import C

#: The ops that take a stack apart, or use each of its matrices by itself.
_UNSTACKS = re.compile("(Index|IndexSelect|Select|Unbind|Bmm|Baddbmm|GroupedMm)Backward")
#: Every step up to this one is checked, since an expert may get its first token at any of them.
_STEPS_OF_GRACE = 100
#: A weight must have taken this many steps before its experts are reported.
_LEAST_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Starved(LogEntry):
    """The experts of one stacked weight that have had no gradient so far, out of `total`."""

    weight: int
    experts: tuple[int, ...]  # those that have had only zeros so far
    total: int


class StarvedExperts(Check):
    """Follows each stack of experts until every one of them has had a gradient."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._known: set[Weight] = set()
        self._starved: dict[Weight, Starved] = {}

    def after_pass(self, running: BackwardPass) -> Iterable[LogEntry]:
        """Start to follow each new 3-D weight that is taken apart, in a model that has a router."""
        if not running.may_read_grads:
            return ()
        for weight in running.bound.keys() - self._known:
            tensor = running.bound[weight].value
            is_stack = isinstance(tensor, Tensor) and tensor.dim() == 3 and not tensor.is_nested
            if not (is_stack and min(tensor.shape) > 1):  # type: ignore[union-attr]
                self._known.add(weight)
            elif nodes := running.evidence.graph.nodes_on_path([tensor])[-2::-1]:
                self._known.add(weight)
                user = next((n for n in nodes if n.rearrangement != C.Rearrangement.WHOLE), None)
                if user and _UNSTACKS.match(user.name) and _has_router(running):
                    count = len(tensor)
                    self._starved[weight] = Starved(weight.number, tuple(range(count)), count)
                    self.loop.events.each_step.add(self._at_each_step)
        return ()

    def _at_each_step(self, step: OptimizerStep) -> Iterable[LogEntry]:
        """Queue a read of the gradient of each expert that has had only zeros, if one is due."""
        is_due = step.number <= _STEPS_OF_GRACE or is_milestone(step.number)
        if not self._starved:
            self.loop.events.each_step.discard(self._at_each_step)
        elif is_due and C.may_run_ops():
            bound = self.loop.roster.binding(
                {w for w in self._starved if w.optimizer_handle is step.optimizer_handle}
            )
            for weight, subject in bound.items():
                grad, before = grad_of(subject.held), self._starved[weight]
                if type(grad) is Tensor and grad.dim() == 3 and not grad.is_sparse:
                    checks = C.ValueChecks([grad[expert] for expert in before.experts])
                    self.loop.batch.add(checks, functools.partial(self._narrow, weight, before))
        return ()

    def _narrow(self, weight: Weight, asked: Starved, checks: C.ValueChecks) -> Iterator[LogEntry]:
        """Keep only the experts whose gradient was zeros again, and log those."""
        before = self._starved.pop(weight, None)
        if before is None:
            return
        idle = {
            expert
            for index, expert in enumerate(asked.experts)
            if checks.is_nonzero(index) is False
        }
        now = dataclasses.replace(before, experts=tuple(e for e in before.experts if e in idle))
        yield now
        if now.experts:
            self._starved[weight] = now

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Warn once of all stacks in which some experts, but not all, never got a gradient."""
        latest = {each.weight: each for each in log.seen(Starved) if each.weight in log.weights}
        # If all get zeros, the fault is the whole weight's.
        found = [each for each in latest.values() if 0 < len(each.experts) < each.total]
        found = [each for each in found if log.weights[each.weight].steps >= _LEAST_STEPS]
        if names := draft.summary(log.identities(each.weight for each in found)):
            worst = max(found, key=lambda each: len(each.experts))
            verdict = zeros.starved(names, worst.experts, worst.total)
            draft.warnings.append(dataclasses.replace(verdict, so_far=not log.has_ended))


def _has_router(running: BackwardPass) -> bool:
    """Return whether the loss depends on a choice that weights have made, and not only the data."""
    if running.recording is None:
        return False
    about = running.recording.about(running.evidence.inputs)
    return any(about.path_through(value)[0].is_discrete for value in about.query.cuts())
