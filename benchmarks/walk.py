"""The walk against its baselines. In each row, every method is asked the same question."""

import collections
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import gradwalk
from benchmarks import graphs, measure, methods
from benchmarks.methods import METHODS, Question
from gradwalk._walk.parameters import named_parameters

GRAPHS = {"Llama, 126 layers": "llama", "unrolled LSTMCell": "lstm_cell", "chain": "chain"}
ONE_LEAF = "one unused leaf"

#: Freeing a long chain that Python has walked crashes torch, so such graphs are never freed.
NEVER_FREED: list[object] = []


def stranger() -> tuple[Tensor, Tensor]:
    """A leaf that is in another graph, which no method can tell without covering this one."""
    leaf = torch.ones(1, requires_grad=True)
    return leaf, leaf.neg()


def _questions(workload: graphs.Workload, unused: Tensor) -> dict[str, Question]:
    if workload.model is None:
        return {ONE_LEAF: unused}
    return {
        "every parameter, by name": workload.model,
        "every parameter, as a list": workload.leaves,
        ONE_LEAF: unused,
    }


def _check_agreement(workload: graphs.Workload, questions: dict[str, Question]) -> None:
    """On a small graph over the same leaves. This also runs each method once before it is timed."""
    out = torch.stack([leaf.sum() for leaf in workload.leaves[::2]]).sum()
    for question in questions.values():
        answers = [method(out, question).answer for method in METHODS.values()]
        assert all(answer == answers[0] for answer in answers)


def compare(name: str) -> dict[str, Any]:
    """Seconds by question and method, and for the floor: the medians over fresh graphs."""
    workload = getattr(graphs, name)()
    unused, _graph = stranger()
    questions = _questions(workload, unused)
    _check_agreement(workload, questions)
    nodes = gradwalk.stats(workload.forward()).nodes
    rounds = 21 if nodes < 100_000 else 3
    times: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    floors: dict[tuple[str, str], list[float]] = collections.defaultdict(list)

    def ask(method: str, label: str, out: Tensor) -> None:
        run = functools.partial(METHODS[method], out, questions[label])
        times[label, method].append(measure.cold(run))

    for _ in range(rounds):
        out = workload.forward()
        for method in METHODS:
            for label in questions if method != "Python walk" else ():
                ask(method, label, out)
        for way, read in methods.floors(out).items():
            floors[way].append(measure.cold(read))
        del out
    # The Python walk leaves an object on each node, so it comes last, and shares no graph.
    for label in list(questions) * rounds:
        NEVER_FREED.append(out := workload.forward())
        ask("Python walk", label, out)
    return {
        "nodes": nodes,
        "floors": {
            kind: min(statistics.median(own) for way, own in floors.items() if way[0] == kind)
            for kind, _ in floors
        },
        "seconds": {q: {m: statistics.median(times[q, m]) for m in METHODS} for q in questions},
    }


def parts() -> dict[str, float]:
    """Seconds for the two questions and for their parts, each part with cold caches of its own."""
    workload, (unused, _graph), frozen = graphs.llama(), stranger(), torch.ones(1)
    model = workload.model
    assert model is not None

    def runs(out: Tensor, names: list[str]) -> dict[str, Callable[[], object]]:
        return {
            ONE_LEAF: lambda: gradwalk.reachable(out, unused),
            "a frozen leaf, which needs no walk": lambda: gradwalk.reachable(out, frozen),
            "every parameter, by name": lambda: gradwalk.reachable(out, model),
            "its parts: listing the parameters": lambda: named_parameters(model),
            "finding their nodes, and the walk": lambda: gradwalk.reachable(out, workload.leaves),
            "making the dict": lambda: dict.fromkeys(names, True),
        }

    times = collections.defaultdict[str, list[float]](list)
    for _ in range(21):
        by_label = runs(workload.forward(), named_parameters(model)[0])
        for label, run in by_label.items():
            times[label].append(measure.cold(run))
        times[f"{ONE_LEAF}, with warm caches"].append(measure.per_call(by_label[ONE_LEAF], 20))
    return {label: statistics.median(own) for label, own in times.items()}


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


def many_outputs() -> list[tuple[str, str]]:
    """One call with each=True against a call for each output, and its memory at 10,000 outputs."""
    workload = graphs.llama(96)
    model, outputs = workload.model, list[Tensor]()
    assert model is not None
    for layer in (m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")):
        layer.register_forward_hook(lambda module, args, result: outputs.append(result))
    workload.forward()
    assert len(outputs) == 96

    def one_by_one() -> list[Any]:
        return [gradwalk.reachable(output, model) for output in outputs]

    def at_once() -> Any:
        return gradwalk.reachable(outputs, model, each=True)

    assert at_once() == one_by_one()
    rows = []
    for caches, clock in (("cold", measure.cold), ("warm", measure.timed)):
        slow, fast = (
            statistics.median(clock(run) for _ in range(21)) for run in (one_by_one, at_once)
        )
        cost = f"{fast * 1e3:.1f} ms, {slow / fast:.1f} times faster than 96 calls"
        rows.append((f"the 96 layers' outputs of a Llama, by name, {caches}", cost))
    chain = [leaf := torch.ones(1, requires_grad=True)]
    for _ in range(200_000):
        chain.append(chain[-1].neg())
    NEVER_FREED.append(chain)
    for count in (1000, 10_000):
        some = chain[:: len(chain) // count][:count]
        grown = measure.peak_growth(functools.partial(gradwalk.reachable, some, leaf, each=True))
        rows.append(
            (
                f"extra memory, {count:,} outputs of a chain",
                f"{grown / len(chain):.0f} bytes a node",
            )
        )
    return rows


def _comparisons(results: dict[str, Any]) -> Iterator[list[str]]:
    for graph, result in results.items():
        for question, seconds in result["seconds"].items():
            ours, *others = seconds.values()
            slower = (f"{other * 1e3:,.2f} ({other / ours:.1f}x)" for other in others)
            yield [graph, question, f"{ours * 1e3:,.2f}", *slower]


def _beside_the_floor(results: dict[str, Any]) -> Iterator[list[str]]:
    for graph, result in results.items():
        nodes, ours = result["nodes"], result["seconds"][ONE_LEAF]["gradwalk"]
        bounds = (f"{s / nodes * 1e9:.0f} ({ours / s:.1f}x)" for s in result["floors"].values())
        yield [graph, f"{nodes:,}", f"{ours / nodes * 1e9:.0f}", *bounds]


def main() -> None:
    measure.native("baselines")
    results = {label: measure.isolated(compare, name) for label, name in GRAPHS.items()}
    measure.table(
        "With cold caches, in ms (and times gradwalk's)",
        ["graph", "question", *METHODS],
        _comparisons(results),
    )
    measure.table(
        "The whole graph, in ns a node (and gradwalk's time over that)",
        ["graph", "nodes", "gradwalk", "floor", "with types", "one path"],
        _beside_the_floor(results),
    )
    shares = measure.isolated(parts)
    measure.table(
        "Where the time goes on the Llama",
        ["what", "times one unused leaf"],
        ([label, f"{each / shares[ONE_LEAF]:.2f}"] for label, each in shares.items()),
    )
    rows = measure.isolated(shortcuts)
    rows += measure.isolated(many_outputs)
    count, query, listing = measure.isolated(crossing)
    cost = f"{query * 1e3:.2f} ms, {query / listing:.2f} times `dict(model.named_parameters())`"
    rows.append((f"a module with {count:,} parameters", cost))
    for name in ("lstm_cell", "chain", "ladder", "wide"):
        rows.append((f"extra memory, {name}", f"{measure.isolated(memory, name):.1f} bytes a node"))
    measure.table("Other queries", ["query", "cost"], rows)
