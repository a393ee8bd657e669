"""Time a training step: plain, with every step watched, and in anomaly mode."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradwalk
from benchmarks import measure

COLUMNS = ("plain", "watched, steady", "watched, first 8 steps", "anomaly mode")


def of(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def mean_seconds(run: Callable[[], object], count: int) -> float:
    def runs() -> None:
        for _ in range(count):
            run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return measure.timed(runs) / count


def costs(model: nn.Module, step: Callable[[], None], rounds: int) -> dict[str, float]:
    """Medians. In each round, 20 plain steps lie before a new watch and 20 after it.

    The steady steps are its 26th to 55th. Those include two later looks, each of two steps.
    """
    with gradwalk.watch(model, steps=None):
        mean_seconds(step, 3)
    results, after = [], mean_seconds(step, 20)
    for _ in range(rounds):
        with gradwalk.watch(model, steps=None) as watch:
            first, _, steady = (mean_seconds(step, count) for count in (8, 17, 30))
        # A NaN would make every step a thorough one. Norms in bfloat16 may stand still.
        assert watch.report.complete and "non-finite" not in str(watch.report), watch.report
        before, after = after, mean_seconds(step, 20)
        with torch.autograd.set_detect_anomaly(True):
            anomaly = mean_seconds(step, 2)
        plain = (before + after) / 2
        results.append((plain, steady / plain, first / plain, anomaly / plain))
    return dict(zip(COLUMNS, map(statistics.median, zip(*results, strict=True)), strict=True))


def cells(measured: dict[str, float]) -> list[str]:
    plain, *ratios = measured.values()
    return [f"{plain * 1e3:.0f} ms", *(f"{ratio:.2f}x" for ratio in ratios)]
