"""Run real backward passes to learn what the edges of the graph cannot tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from gradwalk._debug.torch_.batch import Batch, checked
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.engine import Engine
from gradwalk._walk.load import C


class Observed(NamedTuple):
    """What a backward pass delivered to one input and, if that was None or zeros, why."""

    gradient: Literal["none", "zeros", "values"]
    ended_at: C.NodeInfo | None = None
    awaits_factor: bool = False  # zeros only until a zero factor has taken its first step
    is_finite: bool = True
    cancelled_at: C.NodeInfo | None = None  # all that arrives is this node's rounding noise
    has_zero_factor: bool = False  # `ended_at` is a product that saved an all-zero factor
    underflows: bool = False  # in float16; values arrive if the loss is scaled up


#: Scales that a GradScaler might use. The larger ones overflow where the smaller are enough.
_LOSS_SCALES = (2.0**10, 2.0**16, 2.0**24)


def observe(
    graph: C.GraphQuery,
    outputs: Sequence[Endpoint],
    inputs: list[Endpoint],
    expected: Sequence[bool],
) -> tuple[list[Observed], C.EdgeProbe]:
    """Return what arrives at each input, and the probe that saw what each edge carried.

    `expected` says which inputs the graph promises a gradient. If one of those gets no values, more
    passes are run to learn why. Raise EngineUnavailable if no pass can run.
    """
    engine = Engine(outputs)
    observed, probe = _run_pass(engine, graph, inputs)
    if suspects := probe.cancelled():
        _, whole = _run_pass(engine, graph, inputs, suspects)
        blamed = zip(observed, whole.cancellers(graph, inputs), strict=True)
        observed = [seen._replace(cancelled_at=node) for seen, node in blamed]
    if any(seen.gradient != "values" for seen, fed in zip(observed, expected, strict=True) if fed):
        observed = _with_endings(engine, graph, inputs, observed)
        observed = _with_underflows(engine, graph, inputs, observed)
    return observed, probe


def _run_pass(
    engine: Engine,
    graph: C.GraphQuery,
    inputs: list[Endpoint],
    suspects: Sequence[int] = (),
    scale: float = 1,
) -> tuple[list[Observed], C.EdgeProbe]:
    """Run one backward pass with the outputs scaled by `scale`, and return what it delivered.

    A leaf's gradient is released as soon as it has been classified.
    """
    seen: dict[int, Observed] = {}
    distinct = list({id(each): each for each in inputs}.values())
    probe = C.EdgeProbe.for_own_pass(graph, [*suspects])
    sink = C.GradientSink(distinct, lambda index, grad: seen.update({index: _classify(grad)}))

    def by_id() -> dict[int, Observed]:
        gradients = enumerate(engine.grad(distinct, scale))
        return {id(distinct[i]): seen.get(i) or _classify(grad) for i, grad in gradients}

    try:
        observed = engine.run(by_id, is_alone=not C.is_another_pass_running())
    finally:
        sink.finish()
        probe.finish()
    return [observed[id(each)] for each in inputs], probe


def _with_endings(
    engine: Engine, graph: C.GraphQuery, inputs: list[Endpoint], observed: list[Observed]
) -> list[Observed]:
    """Return `observed` with the node at which each gradient ended, from one more pass."""
    # Ask for every leaf, to see whether a factor that is zero gets a gradient itself.
    _, probe = _run_pass(engine, graph, [*inputs, *graph.leaves()])
    batch = Batch()
    batch.add(probe.checks())
    batch.read()
    endings = probe.endings(graph, inputs)

    def has_zero_factor(node: C.NodeInfo | None) -> bool:
        factors = C.saved_factors(graph, node) if node else []
        checks = checked(factors)
        return any(checks.is_nonzero(index) is False for index in range(len(factors)))

    return [
        seen._replace(
            ended_at=ending.node,
            awaits_factor=ending.awaits_factor,
            has_zero_factor=seen.gradient == "zeros" and has_zero_factor(ending.node),
        )
        for seen, ending in zip(observed, endings, strict=True)
    ]


def _with_underflows(
    engine: Engine, graph: C.GraphQuery, inputs: list[Endpoint], observed: list[Observed]
) -> list[Observed]:
    """In a graph with float16, mark the zero gradients that get values if the loss is scaled."""

    def is_unexplained(seen: Observed) -> bool:
        is_explained = seen.awaits_factor or seen.has_zero_factor or seen.cancelled_at
        return seen.gradient == "zeros" and not (is_explained or seen.underflows)

    if "Half" not in graph.dtypes():
        return observed
    for scale in _LOSS_SCALES:
        asked = [index for index, seen in enumerate(observed) if is_unexplained(seen)]
        if asked:
            scaled, _ = _run_pass(engine, graph, [inputs[index] for index in asked], scale=scale)
            for index, seen in zip(asked, scaled, strict=True):
                arrives = seen.gradient == "values" and seen.is_finite
                observed[index] = observed[index]._replace(underflows=arrives)
    return observed


def delivered(facts: C.GraphFacts) -> Observed:
    """Return what arrived at an input, according to graph facts that a probe has corrected."""
    if not facts.fed:
        return Observed("none", facts.dropper)
    return Observed("values") if facts.live else Observed("zeros", facts.zeroer)


def _classify(gradient: Tensor | None) -> Observed:
    """Return whether a gradient is None, zeros or values, and whether it is finite."""
    if gradient is None:
        return Observed("none")
    checks = checked([gradient])
    is_zeros = checks.is_nonzero(0) is False or gradient.numel() == 0
    return Observed("zeros" if is_zeros else "values", is_finite=not checks.found())
