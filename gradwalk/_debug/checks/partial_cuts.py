"""A gradient may arrive and not be whole: list the cuts between the weights and the loss."""

from collections.abc import Iterator

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.decide import CUT_RULES
from gradwalk._debug.causes.rules import no_derivative
from gradwalk._debug.causes.verdict import Cut
from gradwalk._debug.checks.check import Check, Loop, Pass
from gradwalk._debug.log.log import Sighting, Warned
from gradwalk._walk.load import C

#: Those that write into a tensor which has a graph, and leave that graph as it was.
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_")
_OPENING = "The loss depends on trained weights in a way that no gradient follows."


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
                yield Warned(no_derivative.collective_in_place(op).stripped())
        if log.extras.all_cuts:
            trained = [s.value for w, s in running.bound.items() if w.holder or not log.steps]
            about, cuts = recording.about(trained), Cuts(CUT_RULES)
            for value in about.query.cuts():
                path = about.path_through(value)
                if (site := path[0].site.stripped()) not in self._named:
                    self._named.add(site)
                    verdict = cuts.name(Cut(about, path, is_only=False))
                    yield Warned(verdict.stripped().as_warning(_OPENING))
