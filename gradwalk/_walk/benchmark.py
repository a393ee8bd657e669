"""Time gradwalk on the caller's own graph, beside the two usual ways to get its answer."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwalk._walk.arguments import Endpoint, flatten_outputs, parse_inputs, requires_grad
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.engine import Engine, EngineUnavailable
from gradwalk._walk.load import W
from gradwalk._walk.queries import HiddenGraphWarning, reachable

#: The Python walk is skipped on deeper graphs. A chain of 30,000 nodes with Python objects can
#: still be freed on an 8 MB stack, but one of 100,000 cannot.
_DEEPEST_FOR_PYTHON = 10_000


@dataclasses.dataclass(frozen=True, repr=False)
class Timings:
    """The `seconds` that each method took, and why any was `skipped`. It prints as a table."""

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
def benchmark(outputs: object, inputs: Any) -> Timings:
    """Time `reachable(outputs, inputs)` beside `autograd.grad` and a walk written in Python.

    >>> layer = torch.nn.Linear(2, 1)
    >>> list(gradwalk.benchmark(layer(torch.ones(2)), layer).seconds)
    ['gradwalk', 'autograd.grad', 'python walk']

    Each method starts from the arguments as they were given, so its time includes listing a
    module's parameters. Each time is the best of up to five runs, so caches are warm. This runs
    backward: hooks and recomputation run too. The graph stays usable, and `.grad` stays as it was.
    """
    outputs, inputs = (list(x) if isinstance(x, Iterator) else x for x in (outputs, inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HiddenGraphWarning)
        seconds = {"gradwalk": _best_time(lambda: reachable(outputs, inputs))}
    skipped = {}
    roots = flatten_outputs(outputs)

    def trainable() -> list[Endpoint]:
        return [value for value in parse_inputs(inputs).values if requires_grad(value)]

    try:
        if not trainable():
            raise EngineUnavailable("no input requires grad")
        engine = Engine(roots)
        seconds["autograd.grad"] = engine.run(
            lambda: _best_time(lambda: _synchronize(engine.grad(trainable())))
        )
    except EngineUnavailable as why:
        skipped["autograd.grad"] = str(why)

    _, _, depth = W.Graph(roots).size()
    if depth > _DEEPEST_FOR_PYTHON:
        skipped["python walk"] = (
            f"the graph is {depth:,} edges deep, and torch can crash when it frees so long a "
            "chain of nodes that Python has touched"
        )
    else:
        seconds["python walk"] = _best_time(lambda: python_walk(roots, parse_inputs(inputs).values))
    return Timings(seconds, skipped)


def _best_time(run: Callable[[], object]) -> float:
    """Return the shortest time of up to five runs. No run starts after half a second in all."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _synchronize(gradients: Sequence[Tensor | None]) -> None:
    """Wait for the GPUs that compute these gradients."""
    for device in {g.device for g in gradients if g is not None and g.is_cuda}:
        torch.cuda.synchronize(device)


def python_walk(outputs: Sequence[Endpoint], inputs: Sequence[Endpoint]) -> list[bool]:
    """Return whether each input is reachable, by a walk over `next_functions` in Python.

    This is the baseline. It is iterative, and stops when all inputs are found.
    """

    def key(endpoint: Endpoint) -> object:
        """Return what identifies an endpoint in the walk, or None if it needs no gradient.

        A leaf goes by its id, since finding its accumulator would take an op.
        """
        if not isinstance(endpoint, Tensor):
            return endpoint.node, endpoint.output_nr
        if endpoint.grad_fn is not None:
            return endpoint.grad_fn, endpoint.output_nr
        return id(endpoint) if endpoint.requires_grad else None

    targets, roots = list(map(key, inputs)), list(map(key, outputs))
    missing = set(targets) - {None, *roots}
    wanted = {target[0] for target in missing if isinstance(target, tuple)}
    seen = {None}
    stack: list[Any] = [[root for root in roots if isinstance(root, tuple)]]
    while stack and missing:
        for node, input_nr in stack.pop():
            if node in wanted:
                missing.discard((node, input_nr))
            if node not in seen:
                seen.add(node)
                if edges := node.next_functions:
                    stack.append(edges)
                elif hasattr(node, "variable"):
                    missing.discard(id(node.variable))
    return [target is not None and target not in missing for target in targets]
