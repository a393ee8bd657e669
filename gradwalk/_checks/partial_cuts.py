"""A gradient may arrive and not be whole: list the cuts between the weights and the loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gradwalk._causes.cut import Cut
from gradwalk._causes.cuts import Cuts
from gradwalk._causes.decide import CUT_RULES
from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import no_derivative
from gradwalk._checks.check import Check, Loop, Pass
from gradwalk._extension.load import C
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting
from gradwalk._report.finding import Cause

#: Those that write into a tensor which has a graph, and leave that graph as it was.
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_")
_OPENING = "The loss depends on trained weights in a way that no gradient follows."


@dataclasses.dataclass(frozen=True)
class PartialCut(Alarm):
    pass


class PartialCuts(Check):
    """All of them on request. An in-place collective always, since nobody means that."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._named: set[object] = set()

    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        log, recording = self.loop.log, running.recording
        if recording is None:
            return
        for op in running.ops_named(*_IN_PLACE):
            if op.context != C.Context.FUNCTION and not op.grad_off:
                yield PartialCut(no_derivative.collective_in_place(op).stripped())
        if log.extras.all_cuts:
            trained = [s.value for w, s in running.bound.items() if w.holder or not log.steps]
            about, cuts = recording.about(trained), Cuts(CUT_RULES)
            for value in about.query.cuts():
                path = about.path_through(value)
                if (site := path[0].site.stripped()) not in self._named:
                    self._named.add(site)
                    verdict = cuts.name(Cut(about, path, is_only=False))
                    yield PartialCut(verdict.stripped().as_warning(_OPENING))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Masks and indices are mostly meant, so they come last."""
        verdicts = (each.verdict for each in log.seen(PartialCut))
        draft.warnings += sorted(verdicts, key=lambda each: each.cause is Cause.NON_DIFFERENTIABLE)
