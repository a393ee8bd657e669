"""Time a training step: plain, watched as by default, with every step traced, and in anomaly mode.

A watch and anomaly mode hold for a whole process, so each way has its own. They take turns, which
keeps a shared machine's drift out of the ratios.
"""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch

Job = tuple[nn.Module, Callable[[], Tensor]]
Step = Callable[[], None]

WAYS = ("default", "--steps all", "anomaly mode")
#: The turns that come before the steady ones.
_FIRST_TURNS = 10
#: Two processes that run the same code can differ by a tenth for as long as they live.
_PAIRS = 5
#: Lets the threads of the process before stop spinning.
_PAUSE = 0.02

#: Otherwise a watch's first allocations raise these limits, and the plain loop alone pays for page
#: faults, which can make it the slower of the two.
_STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

_process: dict[str, Any] = {}


class Ratios(NamedTuple):
    """A way's time over the plain time."""

    steady: float  # the median of the turns after the first ones
    whole: float  # of the sums of all turns
    plain_seconds: float  # of one step


def of(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def of_job(make: Callable[[], Job]) -> Step:
    return of(*make())


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _prepare(make: Callable[[], Step], way: str) -> None:
    torch.manual_seed(0)
    _process["step"] = step = make()
    for _ in range(3):
        step()
    torch.set_anomaly_enabled(way == "anomaly mode")
    if way in ("default", "--steps all"):
        steps = DEFAULT_STEPS if way == "default" else None
        _process["watch"] = Watch(Everywhere(), steps).__enter__()


def _turn(count: int) -> float:
    time.sleep(_PAUSE)
    step = _process["step"]
    return seconds(lambda: [step() for _ in range(count)])


def _was_watched_throughout() -> bool:
    if "watch" not in _process:
        return True
    report = _process["watch"].report
    return bool(report.complete) and all(group.cause != "non-finite" for group in report.groups)


def ratios(make: Callable[[], Step], way: str, turns: int, steps_in_turn: int) -> Ratios:
    """Return the medians over several pairs of processes. `make` must be picklable."""
    found = [_ratios_of_one_pair(make, way, turns, steps_in_turn) for _ in range(_PAIRS)]
    return Ratios(*map(statistics.median, zip(*found, strict=True)))


def _ratios_of_one_pair(
    make: Callable[[], Step], way: str, turns: int, steps_in_turn: int
) -> Ratios:
    os.environ.update(_STEADY_MALLOC)
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        plain, other = (
            stack.enter_context(ProcessPoolExecutor(1, context, _prepare, (make, each)))
            for each in ("plain", way)
        )
        pairs = [
            [each.submit(_turn, steps_in_turn).result() for each in (plain, other)]
            for _ in range(_FIRST_TURNS + turns)
        ]
        assert other.submit(_was_watched_throughout).result()
    return Ratios(
        statistics.median(b / a for a, b in pairs[_FIRST_TURNS:]),
        sum(b for _, b in pairs) / sum(a for a, _ in pairs),
        statistics.median(a for a, _ in pairs) / steps_in_turn,
    )


def cells(
    make: Callable[[], Step], turns: int = 100, steps_in_turn: int = 1, ways: Sequence[str] = WAYS
) -> list[str]:
    """Return the plain time, and the steady ratio for each way."""
    found = [ratios(make, way, 5 if "anomaly" in way else turns, steps_in_turn) for way in ways]
    return [f"{found[0].plain_seconds * 1e3:.3g} ms", *(f"{each.steady:.2f}x" for each in found)]
