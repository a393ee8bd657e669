"""Time a training step: plain, with every step watched, and in anomaly mode.

A watch and anomaly mode hold for a whole process, so each way has its own. They take one step each
in turn, which keeps a shared machine's drift out of the ratios.
"""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

import gradwalk

Job = tuple[nn.Module, Callable[[], Tensor]]

COLUMNS = ("plain", "watched, steady", "watched, steps 1 to 33", "anomaly mode")
_FIRST_STEPS = 33
#: Lets the threads of the process before stop spinning.
_PAUSE = 0.02

_process: dict[str, Any] = {}


def of(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _prepare(make: Callable[[], Job], way: str) -> None:
    torch.manual_seed(0)
    model, loss = make()
    _process["step"] = step = of(model, loss)
    for _ in range(3):
        step()
    torch.set_anomaly_enabled(way == "anomaly")
    if way == "watched":
        _process["watch"] = gradwalk.watch(model, steps=None).__enter__()


def _step() -> float:
    time.sleep(_PAUSE)
    return seconds(_process["step"])


def _was_watched_throughout() -> bool:
    report = _process["watch"].report
    return bool(report.complete) and all(group.cause != "non-finite" for group in report.groups)


def cells(make: Callable[[], Job], steady_steps: int = 100) -> list[str]:
    """The steady figure is the median ratio, from step 34 on. `make` must be picklable."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        plain, watched, anomaly = (
            stack.enter_context(ProcessPoolExecutor(1, context, _prepare, (make, way)))
            for way in ("plain", "watched", "anomaly")
        )

        def in_turn(other: ProcessPoolExecutor, count: int) -> list[list[float]]:
            return [[each.submit(_step).result() for each in (plain, other)] for _ in range(count)]

        first, steady = in_turn(watched, _FIRST_STEPS), in_turn(watched, steady_steps)
        assert watched.submit(_was_watched_throughout).result()
        checked = in_turn(anomaly, 7)
    ratios = [
        statistics.median(b / a for a, b in steady),
        sum(b for _, b in first) / sum(a for a, _ in first),
        statistics.median(b / a for a, b in checked),
    ]
    usual = statistics.median(a for a, _ in steady)
    return [f"{usual * 1e3:.0f} ms", *(f"{ratio:.2f}x" for ratio in ratios)]
