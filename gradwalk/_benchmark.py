"""Time gradwalk on the caller's own graph, beside the two usual ways to get its answer."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwalk._evidence.arguments import Endpoint, flatten_outputs, parse_inputs, requires_grad
from gradwalk._evidence.engine import Engine, EngineUnavailable
from gradwalk._extension.load import C
from gradwalk._torch.compiler import uncompiled

#: A chain of 30,000 nodes with Python objects is still freed on an 8 MB stack; 100,000 is not.
_DEEPEST_FOR_PYTHON = 10_000


@dataclasses.dataclass(frozen=True, repr=False)
class Timings:
    """`seconds` and, for each method left out, why it was `skipped`. Prints as a table."""

    seconds: dict[str, float]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        ours = self.seconds["gradwalk"]
        rows = [f"{'method':<15}{'time':>14}{'relative':>12}"]
        rows += [
            f"{method:<15}{seconds * 1e3:>11,.3f} ms{seconds / ours:>11,.1f}x"
            for method, seconds in self.seconds.items()
        ]
        rows += [f"{method:<15}skipped: {why}" for method, why in self.skipped.items()]
        return "\n".join(rows)


@uncompiled
def benchmark(outputs: object, inputs: object) -> Timings:
    """Time `reachable(outputs, inputs)` beside `autograd.grad` and a walk written in Python.

    >>> layer = torch.nn.Linear(2, 1)
    >>> list(gradwalk.benchmark(layer(torch.ones(2)), layer).seconds)
    ['gradwalk', 'autograd.grad', 'python walk']

    Each time is the best of up to five runs, so caches are warm. This runs backward: hooks and
    recomputation run too. The graph stays usable, and `.grad` stays as it was.
    """
    roots = flatten_outputs(outputs)
    values, names = parse_inputs(inputs)
    seconds = {"gradwalk": _best(lambda: C.reach(roots, values, names))}
    skipped = {}
    graph = C.GraphQuery(roots)
    trainable = [value for value in values if requires_grad(value)]

    try:
        if not trainable:
            raise EngineUnavailable("no input requires grad")
        engine = Engine(graph, roots)
        with engine.probing():
            seconds["autograd.grad"] = _best(lambda: _finish(engine.grad(trainable)))
    except EngineUnavailable as why:
        skipped["autograd.grad"] = str(why)

    if (depth := graph.size()[2]) > _DEEPEST_FOR_PYTHON:
        skipped["python walk"] = (
            f"the graph is {depth:,} edges deep, and torch can crash when it frees so long a "
            "chain of nodes that Python has touched"
        )
    else:
        seconds["python walk"] = _best(lambda: python_walk(roots, values))
    return Timings(seconds, skipped)


def _best(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _finish(gradients: Sequence[Tensor | None]) -> None:
    for device in {g.device for g in gradients if g is not None and g.is_cuda}:
        torch.cuda.synchronize(device)


def python_walk(outputs: Sequence[Endpoint], inputs: Sequence[Endpoint]) -> list[bool]:
    """The baseline: an iterative walk over `next_functions` that stops when all are found."""

    def edge(endpoint: Endpoint) -> tuple[Any, int]:
        if not isinstance(endpoint, Tensor):
            return endpoint.node, endpoint.output_nr
        if endpoint.grad_fn is not None or not endpoint.requires_grad:
            return endpoint.grad_fn, endpoint.output_nr
        try:
            with torch.inference_mode(False):
                return torch.autograd.graph.get_gradient_edge(endpoint).node, 0
        except (RuntimeError, AttributeError):  # a sparse or inference leaf allows no view
            return None, 0

    targets = [edge(endpoint) for endpoint in inputs]
    missing = {target for target in targets if target[0] is not None}
    wanted = {node for node, _ in missing}
    seen = {None}
    stack = [tuple(edge(endpoint) for endpoint in outputs)]
    while stack and missing:
        for node, input_nr in stack.pop():
            if node in wanted:
                missing.discard((node, input_nr))
            if node not in seen:
                seen.add(node)
                stack.append(node.next_functions)
    return [target[0] is not None and target not in missing for target in targets]
