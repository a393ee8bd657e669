"""Find the line of a NaN in an untraced step, from a traced step whose graph has the same shape."""

from __future__ import annotations

from gradwalk._debug.causes.rules import non_finite
from gradwalk._debug.causes.verdict import Verdict
from gradwalk._debug.checks.check import BackwardPass, Loop
from gradwalk._debug.evidence.trace import Op, Recording
from gradwalk._debug.report.names import Folder
from gradwalk._debug.torch_.patches import BackwardCall
from gradwalk._walk.arguments import find_endpoints
from gradwalk._walk.load import C

_SHAPES_KEPT = 8


class UntracedNan:
    """Keeps the traces of a few recent graphs, to look up the nodes of untraced ones in them."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._shapes: dict[int, tuple[C.GraphShape, Recording]] = {}  # by the graph's signature

    def remember(self, running: BackwardPass) -> None:
        """Keep the shape and the trace of this pass's graph, and forget the oldest if too many."""
        observer = self._loop.observer
        if observer and running.recording and running.is_scanned:
            self._shapes.pop(observer.signature, None)
            self._shapes[observer.signature] = (
                C.GraphShape(running.evidence.graph),
                running.recording,
            )
            if len(self._shapes) > _SHAPES_KEPT:
                del self._shapes[next(iter(self._shapes))]

    def verdict(
        self, event: C.NonFiniteEvent | None, call: BackwardCall | None
    ) -> tuple[Verdict, frozenset[int]]:
        """Return the verdict on a NaN or Inf, and the weights whose gradients it has reached.

        Without `call` the graph is gone, and without `event` its pass has yet to run.
        """
        loop = self._loop
        is_in_loss = event is None or event.where == C.Where.IN_LOSS
        timelines = set(event.timelines if event else ())
        affected = frozenset(w.number for w in loop.roster.observed() if w.timeline in timelines)
        names = [identity.name for identity in loop.log.identities(affected)]
        every = (weight.record.identity.name for weight in loop.log.weights.values())
        near = f"It reaches the gradients of {Folder(every).summary(names)}." if names else ""
        if call is None or (event and is_in_loss):
            return non_finite.in_untraced_step(is_in_loss, False, near, None), affected

        graph = C.GraphQuery(find_endpoints(call.outputs))
        suspects = C.suspects_for_loss(graph) if is_in_loss else C.suspects_for_gradients(graph)
        if maker := self._one_line(graph, suspects.makers):
            return non_finite.by_traced_twin(maker, is_in_loss), affected
        if weight := loop.roster.weight_of(suspects.nearest_leaf):
            name = loop.log.weights[weight.number].record.identity.name
            near += f" The last weight that was used before it is {name}."
        seen = self._one_line(graph, [suspects.seen_at] if suspects.seen_at else [])
        verdict = non_finite.in_untraced_step(is_in_loss, suspects.is_in_data, near.strip(), seen)
        return verdict, affected

    def _one_line(self, graph: C.GraphQuery, nodes: list[C.NodeInfo]) -> Op | None:
        """Return an op that made one of these nodes, if one line has made them all."""
        assert self._loop.observer is not None
        if not nodes or self._loop.observer.signature not in self._shapes:
            return None
        shape, recording = self._shapes[self._loop.observer.signature]
        ops: list[Op | None] = []
        for node in nodes:
            found = [recording.op_of(each) for each in shape.counterparts(graph, node)]
            if found:
                ops += found
            else:
                ops.append(None)  # the line of this node is unknown
        lines = {(op.site.place, op.site.library, op.name) if op else None for op in ops}
        return ops[0] if len(lines) == 1 else None
