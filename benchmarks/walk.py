"""The walk against its baselines, on a query that must cover the whole graph."""

import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gradwalk
from benchmarks import graphs, measure
from gradwalk._benchmark import python_walk
from gradwalk._extension import build, recipe

GRAPHS = {"Llama, 126 layers": "llama", "unrolled LSTMCell": "lstm_cell", "chain": "chain"}
BASELINES = ("Python walk", "DDP's method", "autograd.grad")

#: Freeing a long chain that Python has walked crashes torch, so such graphs are never freed.
NEVER_FREED: list[object] = []


@functools.cache
def native() -> Any:
    folder = Path(__file__).parent / "native"
    key = "baselines-" + recipe.key(folder)
    return build.load("baselines", key, [folder / "baselines.cpp"], recipe.FLAGS)


def stranger() -> tuple[Tensor, Tensor]:
    """A leaf that is in another graph, which no method can tell without covering this one."""
    leaf = torch.ones(1, requires_grad=True)
    return leaf, leaf.neg()


def whole_graph(name: str) -> dict[str, float]:
    """Nanoseconds a node for each method: the median over fresh graphs."""
    workload = getattr(graphs, name)()
    unused, _graph = stranger()
    nodes = gradwalk.stats(workload.forward()).nodes

    def python(out: Tensor) -> Callable[[], object]:
        NEVER_FREED.append(out)
        return lambda: python_walk([out], [unused])

    methods: dict[str, Callable[[Tensor], Callable[[], object]]] = {
        "gradwalk": lambda out: lambda: gradwalk.reachable(out, unused),
        "DDP's method": lambda out: lambda: native().ddp_walk(out),
        "floor": lambda out: native().Floor(out).read,
        "autograd.grad": lambda out: (
            lambda: torch.autograd.grad(out, [*workload.leaves, unused], allow_unused=True)
        ),
        "Python walk": python,
    }
    for prepare in methods.values():
        prepare(torch.stack([leaf.sum() for leaf in workload.leaves]).sum())()
    times: dict[str, list[float]] = {method: [] for method in methods}
    for _ in range(15 if nodes < 100_000 else 3):
        # Only the engine changes the graph, so the others can share one before it runs.
        out = workload.forward()
        for method in ("gradwalk", "DDP's method", "floor", "autograd.grad"):
            times[method].append(measure.cold(methods[method](out)))
        del out
    for _ in times["gradwalk"]:
        times["Python walk"].append(measure.cold(python(workload.forward())))
    return {"nodes": nodes} | {m: statistics.median(t) / nodes * 1e9 for m, t in times.items()}


def shortcuts() -> list[tuple[str, str]]:
    unused, _graph = stranger()
    frozen = torch.ones(1)
    near = graphs.chain().forward()
    out = near.neg().neg().neg()
    whole = min(measure.cold(lambda: gradwalk.reachable(out, unused)) for _ in range(3))
    x = torch.ones(1, requires_grad=True)
    y, plain = (x * 2).sin(), torch.ones(1)

    def faster(target: Tensor) -> str:
        runs = [measure.cold(lambda: gradwalk.reachable(out, target)) for _ in range(9)]
        warm = measure.per_call(lambda: gradwalk.reachable(out, target))
        return (
            f"{whole / statistics.median(runs):,.0f} times faster than the whole walk "
            f"({whole / warm:,.0f} with warm caches)"
        )

    small = measure.per_call(lambda: gradwalk.reachable(y, x))
    addition = measure.per_call(lambda: plain + plain)
    return [
        ("an input near the output of 1M nodes", faster(near)),
        ("a frozen leaf, same graph", faster(frozen)),
        ("one small query", f"{small * 1e6:.2f} µs, {small / addition:.1f} times `x + x`"),
    ]


def memory(name: str) -> float:
    unused, _graph = stranger()
    gradwalk.reachable(graphs.chain(10_000).forward(), unused)
    out = getattr(graphs, name)().forward()
    return measure.peak_growth(lambda: gradwalk.reachable(out, unused)) / gradwalk.stats(out).nodes


def crossing() -> tuple[int, float, float]:
    """A query for every parameter of a model: how much is the walk, and how much is Python?"""
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(500)))
    out = model(torch.ones(1))
    query = measure.per_call(lambda: gradwalk.reachable(out, model), 50)
    return 1000, query, measure.per_call(lambda: dict(model.named_parameters()), 50)


def _rows() -> Iterator[list[object]]:
    for label, name in GRAPHS.items():
        ns = measure.isolated(whole_graph, name)
        ours = ns["gradwalk"]
        slower = [f"{ns[method]:,.0f} ({ns[method] / ours:.1f}x)" for method in BASELINES]
        yield [label, f"{ns['nodes']:,}", f"{ours:.0f}", f"{ns['floor']:.0f}", *slower]


def main() -> None:
    native()
    header = ["graph", "nodes", "gradwalk", "floor", *BASELINES]
    measure.table("The whole graph, in ns a node (and times gradwalk's)", header, _rows())
    rows = measure.isolated(shortcuts)
    count, query, listing = measure.isolated(crossing)
    cost = f"{query * 1e3:.2f} ms, {query / listing:.2f} times `dict(model.named_parameters())`"
    rows.append((f"a module with {count:,} parameters", cost))
    for name in ("lstm_cell", "chain", "ladder", "wide"):
        rows.append((f"extra memory, {name}", f"{measure.isolated(memory, name):.1f} bytes a node"))
    measure.table("Other queries", ["query", "cost"], rows)
