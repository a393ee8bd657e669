"""Ask the real engine what edges cannot tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradwalk._arguments import Endpoint
from gradwalk._engine import Engine
from gradwalk._native import C


class Observed(NamedTuple):
    gradient: Literal["none", "zeros", "values"]
    ended_at: C.NodeInfo | None = None
    passing: bool = False  # zeros only until a zero factor has taken its first step


def observe(
    graph: C.Graph, outputs: Sequence[Endpoint], inputs: list[Endpoint], expected: Sequence[bool]
) -> list[Observed]:
    """What arrives at each input. Raises EngineUnavailable if the engine cannot say."""
    engine = Engine(graph, outputs)
    with engine.rehearsal():
        observed = [Observed(_kind(gradient)) for gradient in engine.grad(inputs)]
    if all(seen.gradient == "values" for seen, fed in zip(observed, expected, strict=True) if fed):
        return observed
    # Looking at every edge is slow, so it waits until there is something to look for. All leaves
    # are asked for, to see whether a zero factor gets a gradient itself.
    with engine.rehearsal(watch=True) as rehearsal:
        engine.grad([*inputs, *graph.leaves()])
        blames = rehearsal.blame(inputs)
    return [Observed(seen.gradient, *blame) for seen, blame in zip(observed, blames, strict=True)]


def _kind(gradient: Tensor | None) -> Literal["none", "zeros", "values"]:
    if gradient is None:
        return "none"
    return "values" if has_values(gradient) else "zeros"


def has_values(gradient: Tensor) -> bool:
    """Whether any element is not zero. For a DTensor, on this rank: gradwalk does not talk."""
    gradient = getattr(gradient, "to_local", lambda: gradient)()
    if gradient.is_nested:
        return any(map(has_values, gradient.unbind()))
    if gradient.layout != torch.strided:
        gradient = gradient.coalesce().values() if gradient.is_sparse else gradient.to_dense()
    return bool(gradient.any())
