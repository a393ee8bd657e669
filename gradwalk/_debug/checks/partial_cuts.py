"""List the cuts between the weights and the loss, since a gradient may arrive and not be whole."""

from collections.abc import Iterator

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.decide import CUT_RULES
from gradwalk._debug.causes.rules import no_derivative
from gradwalk._debug.causes.verdict import Cut
from gradwalk._debug.checks.check import BackwardPass, Check, Loop
from gradwalk._debug.log.log import LogEntry, Warned
from gradwalk._walk.arguments import requires_grad
from gradwalk._walk.load import C

#: The collectives that write into a tensor which has a graph, and leave that graph as it was.
_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_")
_OPENING = "The loss depends on trained weights in a way that no gradient follows."


class PartialCuts(Check):
    """Warns of cuts that leave out part of a gradient.

    All cuts are listed only on request. An in-place collective always is, since nobody intends that
    cut.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._named: set[object] = set()  # the sites already reported

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Warn of in-place collectives and, with `all_cuts`, of every other cut, once a site."""
        log, recording = self.loop.log, running.recording
        if recording is None:
            return
        for op in running.ops_named(*_IN_PLACE):
            if op.context != C.Context.FUNCTION and not op.grad_off:
                yield Warned(no_derivative.collective_in_place(op).stripped())
        if log.extras.all_cuts:
            trained = [
                subject.value
                for weight, subject in running.bound.items()
                if (weight.optimizer_handle or not log.steps) and requires_grad(subject.value)
            ]
            about, cuts = recording.about(trained), Cuts(CUT_RULES)
            for value in about.query.cuts():
                cut = Cut(about, about.path_through(value), is_only=False)
                site = cut.op.site.stripped()
                if site not in self._named and not no_derivative.only_looks_up(cut):
                    self._named.add(site)
                    yield Warned(cuts.name(cut).stripped().as_warning(_OPENING))
