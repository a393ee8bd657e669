"""Ask the real engine what edges cannot tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from gradwalk._evidence.arguments import Endpoint
from gradwalk._evidence.engine import Engine
from gradwalk._extension.load import C
from gradwalk._torch.batch import Batch, checked


class Observed(NamedTuple):
    gradient: Literal["none", "zeros", "values"]
    ended_at: C.NodeInfo | None = None
    awaits_factor: bool = False  # zeros only until a zero factor has taken its first step
    is_finite: bool = True
    cancelled_at: C.NodeInfo | None = None  # all that arrives is the rounding noise from there
    has_zero_factor: bool = False  # `ended_at` is a product, and has saved one that is all zeros
    underflows: bool = False  # in float16; values arrive if the loss is scaled up


#: As a GradScaler might. The larger ones overflow where the smaller ones are enough.
_LOSS_SCALES = (2.0**10, 2.0**16, 2.0**24)


def observe(
    graph: C.GraphQuery,
    outputs: Sequence[Endpoint],
    inputs: list[Endpoint],
    expected: Sequence[bool],
) -> tuple[list[Observed], C.EdgeProbe]:
    """What arrives at each input, and on the way. Raises EngineUnavailable if no pass can run."""
    engine = Engine(graph, outputs)
    with engine.probing() as probe:
        observed = engine.look_at(inputs, _looked_at)
    if suspects := probe.cancelled():
        with engine.probing(suspects) as whole:
            engine.look_at(inputs, lambda gradient: None)
        blamed = zip(observed, whole.cancellers(graph, inputs), strict=True)
        observed = [seen._replace(cancelled_at=node) for seen, node in blamed]
    if any(seen.gradient != "values" for seen, fed in zip(observed, expected, strict=True) if fed):
        observed = _with_endings(engine, graph, inputs, observed)
        observed = _with_underflows(engine, graph, inputs, observed)
    return observed, probe


def _with_endings(
    engine: Engine, graph: C.GraphQuery, inputs: list[Endpoint], observed: list[Observed]
) -> list[Observed]:
    with engine.probing() as probe:
        # All leaves are asked for, to see whether a zero factor gets a gradient itself.
        engine.look_at([*inputs, *graph.leaves()], lambda gradient: None)
    batch = Batch()
    batch.add(probe.checks())
    batch.read()
    endings = probe.endings(graph, inputs)

    def has_zero_factor(node: C.NodeInfo | None) -> bool:
        factors = C.saved_factors(graph, node) if node else []
        return False in map(checked(factors).is_nonzero, range(len(factors)))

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
    def is_open(seen: Observed) -> bool:
        is_explained = seen.awaits_factor or seen.has_zero_factor or seen.cancelled_at
        return seen.gradient == "zeros" and not (is_explained or seen.underflows)

    for scale in _LOSS_SCALES if C.has_float16(graph) else ():
        if asked := [index for index, seen in enumerate(observed) if is_open(seen)]:
            with engine.probing():
                scaled = engine.look_at([inputs[index] for index in asked], _looked_at, scale)
            for index, seen in zip(asked, scaled, strict=True):
                arrives = seen.gradient == "values" and seen.is_finite
                observed[index] = observed[index]._replace(underflows=arrives)
    return observed


def delivered(facts: C.GraphFacts) -> Observed:
    """What arrived, by facts that a probe has corrected."""
    if not facts.fed:
        return Observed("none", facts.dropper)
    return Observed("values") if facts.live else Observed("zeros", facts.zeroer)


def _looked_at(gradient: Tensor | None) -> Observed:
    if gradient is None:
        return Observed("none")
    checks = checked([gradient])
    is_zeros = checks.is_nonzero(0) is False or gradient.numel() == 0
    return Observed("zeros" if is_zeros else "values", is_finite=not checks.found())
