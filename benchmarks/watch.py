"""What a watch costs at each step: on steady loops, on loops that always change, and at length."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import gradwalk
from benchmarks import graphs, measure, steps
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.session.guard import Guard
from gradwalk._debug.watch import Watch


def gpt2(rows: int, length: int, layers: int = 12) -> steps.Step:
    model, ids = graphs.small_gpt2(layers), torch.randint(1000, (rows, length))
    return steps.of(model, lambda: model(ids, labels=ids).loss)


def _mlp() -> nn.Sequential:
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


def mlp() -> steps.Step:
    """As programs/mlp.py, on one thread."""
    torch.set_num_threads(1)
    model, x, labels = _mlp(), torch.randn(64, 64), torch.randint(10, (64,))
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def new_graph() -> steps.Step:
    """Each step has a sequence of another length, and drops other layers."""
    torch.set_num_threads(1)
    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    cell, head = nn.GRUCell(4, 8), nn.Linear(8, 1)

    def loss() -> torch.Tensor:
        x, state = torch.randn(int(torch.randint(2, 30, ())), 8, 4), torch.zeros(8, 8)
        for item in x:
            state = cell(item, state)
        for block in blocks:
            if torch.rand(()) < 0.7:
                state = state + block(state).tanh()
        return F.mse_loss(head(state), x[-1, :, :1])

    return steps.of(nn.ModuleList([cell, blocks, head]), loss)


def new_optimizer(with_new_layer: bool) -> steps.Step:
    torch.set_num_threads(1)
    model, x, labels = _mlp(), torch.randn(64, 64), torch.randint(10, (64,))

    def step() -> None:
        head = nn.Linear(10, 10) if with_new_layer else nn.Identity()
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.01)
        optimizer.zero_grad()
        F.cross_entropy(head(model(x)), labels).backward()
        optimizer.step()

    return step


def memory_over_steps(count: int, traced: int | None) -> list[int]:
    """Return the highest resident size in each quarter of the run."""
    step, sizes = gpt2(1, 32, layers=2), []
    with Watch(Everywhere(), traced) as watch:
        for _ in range(count // 100):
            for _ in range(100):
                step()
            sizes.append(measure.resident())
    assert watch.report.complete
    quarter = len(sizes) // 4
    return [max(sizes[first : first + quarter]) for first in range(0, 4 * quarter, quarter)]


def added_seconds(layers: int) -> float:
    """Return what a default watch adds to a steady step of so many small layers."""
    torch.set_num_threads(1)
    model, x = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers)), torch.randn(4, 16)
    step = steps.of(model, lambda: torch.stack([layer(x) for layer in model]).square().mean())
    spent, call = [0.0], Guard.__call__

    def timed(guard: Guard, *args: Any) -> Any:
        start = time.perf_counter()
        result = call(guard, *args)
        spent[0] += time.perf_counter() - start
        return result

    # The time in the hooks is summed directly, since two runs differ by more than that.
    Guard.__call__ = timed  # type: ignore[method-assign, assignment]
    with gradwalk.watch(model):
        times = []
        for _ in range(60):
            spent[0] = 0
            step()
            times.append(spent[0])
    return statistics.median(times[10:])


def steady_steps() -> None:
    measure.table(
        "A steady training step",
        ["loop", "plain", *steps.WAYS],
        [
            ["GPT-2, 4 x 64 tokens", *steps.cells(functools.partial(gpt2, 4, 64), 40, pairs=3)],
            ["GPT-2, 1 x 32 tokens", *steps.cells(functools.partial(gpt2, 1, 32), 80, pairs=3)],
            ["MLP", *steps.cells(mlp, 50, 40, pairs=3)],
        ],
    )


def main() -> None:
    steady_steps()
    changing: dict[str, Callable[[], steps.Step]] = {
        "graph and dropped layers": new_graph,
        "optimizer": functools.partial(new_optimizer, False),
        "layer and optimizer": functools.partial(new_optimizer, True),
    }
    found = {name: steps.turns(make, "default", 100, 40) for name, make in changing.items()}
    measure.table(
        "4,000 default steps of a loop that changes at every step",
        ["what is new", "plain", "all steps", "the median after step 400"],
        (
            [
                name,
                f"{steps.plain_seconds(each) * 1e3:.2f} ms",
                f"{steps.ratio_of_sums(each):.2f}x",
                f"{steps.median_ratio(each):.2f}x",
            ]
            for name, each in found.items()
        ),
    )
    small, large = (measure.isolated(added_seconds, layers) for layers in (100, 1000))
    measure.table(
        "The time that a default watch adds to a step",
        ["200 parameters", "2,000 parameters"],
        [[f"{small * 1e6:.0f} us", f"{large * 1e6:.0f} us ({large / small:.1f}x)"]],
    )
    runs = {"default, 100,000 steps": (100_000, 3), "--steps all, 10,000 steps": (10_000, None)}
    measure.table(
        "The highest resident size in each quarter of a run of a two-layer GPT-2",
        ["run", "first", "second", "third", "fourth"],
        (
            [name, *(f"{size / 1e6:.0f} MB" for size in measure.isolated(memory_over_steps, *run))]
            for name, run in runs.items()
        ),
    )
