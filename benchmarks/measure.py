"""Clocks, memory gauges, native baselines and tables for the benchmarks."""

import ctypes
import functools
import gc
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from gradwalk._walk import build, recipe


@functools.cache
def native(name: str) -> Any:
    """Compile and load a source in native/, which may include those of gradwalk."""
    folder = Path(__file__).parent / "native"
    key = f"{name}-{recipe.key(folder)}-{recipe.key()[-16:]}"
    return build.load(name, key, [folder / f"{name}.cpp"], recipe.FLAGS)


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.zeros(64 << 20)  # 256 MB, several times any last-level cache


def timed(run: Callable[[], object]) -> float:
    """Seconds for one call. Its result is dropped after the clock stops."""
    gc.disable()
    try:
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        del result
        return seconds
    finally:
        gc.enable()


def _settle_heap() -> None:
    """glibc sorts the chunks that were freed earlier when it is next asked for a large block.

    That would be charged to whichever method asked first. One request sorts up to 10,000.
    """
    for _ in range(1000):
        bytes(50_000)


def cold(run: Callable[[], object]) -> float:
    """Seconds for one call, after the processor's caches were filled with something else."""
    _settle_heap()
    _ballast().add_(1)
    return timed(run)


def per_call(run: Callable[[], object], calls: int = 20_000) -> float:
    def loop() -> None:
        for _ in range(calls):
            run()

    return min(timed(loop) for _ in range(5)) / calls


def resident(field: str = "VmRSS") -> int:
    """Bytes, from Linux's account of this process. VmHWM is the peak."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def peak_growth(run: Callable[[], object]) -> int:
    """How far a call raises resident memory, with the allocator's spare pages given back first."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    run()
    return max(resident("VmHWM") - before, 0)


def isolated(function: Callable[..., object], *arguments: object) -> Any:
    """Call a module's function in a new process, so that no earlier graph has shaped its heap."""
    code = (
        f"import json, os, sys; from {function.__module__} import {function.__name__} as f;"
        "print(json.dumps(f(*json.loads(sys.argv[1]))), flush=True); os._exit(0)"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
