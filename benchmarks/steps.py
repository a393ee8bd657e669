"""Time a training step: plain, watched as by default, with every step traced, and in anomaly mode.

A watch and anomaly mode hold for a whole process, so each way has its own. They take turns, which
keeps a shared machine's drift out of the ratios.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch

Job = tuple[nn.Module, Callable[[], Tensor]]
Step = Callable[[], None]

WAYS = ("default", "on_step", "--steps all", "anomaly mode")
#: The turns that come before the steady ones.
FIRST_TURNS = 10
#: Lets the threads of the process before stop spinning.
_PAUSE = 0.02

#: Otherwise a watch's first allocations raise these limits, and the plain loop alone pays for page
#: faults, which can make it the slower of the two.
_STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

_process: dict[str, Any] = {}


#: For each pair of processes and each of their turns: the plain seconds, and the other way's.
Times = list[list[tuple[float, float]]]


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


def _prepare(make: Callable[[], Step], way: str, folder: str) -> None:
    torch.manual_seed(0)
    _process["step"] = step = make()
    for _ in range(3):
        step()
    torch.set_anomaly_enabled(way == "anomaly mode")
    watches: dict[str, dict[str, Any]] = {
        "default": {},
        "on_step": {"on_step": lambda step, values: None},
        "--steps all": {"steps": None},
        "--record": {"record": os.path.join(folder, "run.gw")},
    }
    if way in watches:
        options: dict[str, Any] = {"steps": DEFAULT_STEPS} | watches[way]
        _process["watch"] = Watch(Everywhere(), **options).__enter__()


def _turn(count: int) -> float:
    time.sleep(_PAUSE)
    step = _process["step"]
    return seconds(lambda: [step() for _ in range(count)])


def _was_watched_throughout() -> bool:
    if "watch" not in _process:
        return True
    report = _process["watch"].report
    return bool(report.complete) and all(group.cause != "non-finite" for group in report.groups)


def turns(
    make: Callable[[], Step], way: str, count: int, steps_in_turn: int = 1, pairs: int = 5
) -> Times:
    """Time a step in one way and plainly, by turns. `make` must be picklable.

    It takes several pairs of processes, since two that run the same code can differ by a tenth.
    """
    return [_turns_of_one_pair(make, way, count, steps_in_turn) for _ in range(pairs)]


def _turns_of_one_pair(
    make: Callable[[], Step], way: str, count: int, steps_in_turn: int
) -> list[tuple[float, float]]:
    os.environ.update(_STEADY_MALLOC)
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        plain, other = (
            stack.enter_context(ProcessPoolExecutor(1, context, _prepare, (make, each, folder)))
            for each in ("plain", way)
        )
        for started in [each.submit(_turn, 0) for each in (plain, other)]:
            started.result()

        def step_seconds(process: ProcessPoolExecutor) -> float:
            return process.submit(_turn, steps_in_turn).result() / steps_in_turn

        times = [(step_seconds(plain), step_seconds(other)) for _ in range(count)]
        assert other.submit(_was_watched_throughout).result()
    return times


def plain_seconds(times: Times) -> float:
    return statistics.median(plain for pair in times for plain, _ in pair)


def median_ratio(times: Times, which: slice = slice(FIRST_TURNS, None)) -> float:
    """Return the ratio of a usual turn, by default of a steady one."""
    medians = (statistics.median(b / a for a, b in pair[which]) for pair in times)
    return statistics.median(medians)


def ratio_of_sums(times: Times, which: slice = slice(None)) -> float:
    """Return the ratio of these turns together, so that one-time costs count."""
    sums = ([sum(side) for side in zip(*pair[which], strict=True)] for pair in times)
    return statistics.median(other / plain for plain, other in sums)


def cells(
    make: Callable[[], Step], count: int = 100, steps_in_turn: int = 1, pairs: int = 5
) -> list[str]:
    """Return the plain time, and the steady ratio for each way."""
    found = []
    for way in WAYS:
        if way == "anomaly mode":  # which is slow, and far above any noise
            found.append(turns(make, way, FIRST_TURNS + min(count, 5), steps_in_turn, pairs=1))
        else:
            found.append(turns(make, way, FIRST_TURNS + count, steps_in_turn, pairs))
    plain = f"{plain_seconds(found[0]) * 1e3:.3g} ms"
    return [plain, *(f"{median_ratio(each):.2f}x" for each in found)]
