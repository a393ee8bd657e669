"""What it costs to record a run, how large a record is, and how long comparing two takes."""

import functools
import os
import statistics
import tempfile
from pathlib import Path

import torch

import gradwalk
from benchmarks import graphs, measure, steps
from gradwalk._debug.compare.recording import LEAST_STEPS


def gpt2(width: int, layers: int, rows: int, length: int) -> steps.Step:
    model, ids = graphs.small_gpt2(layers, width), torch.randint(1000, (rows, length))
    return steps.of(model, lambda: model(ids, labels=ids).loss)


def _costs(width: int, layers: int, rows: int, length: int) -> list[str]:
    """Return a table's row, which sets a recording watch against no watch and a default one."""
    values = sum(each.numel() for each in graphs.small_gpt2(layers, width).parameters())
    make = functools.partial(gpt2, width, layers, rows, length)
    recording, default = (steps.turns(make, way, 30, pairs=3) for way in ("--record", "default"))
    # The step after the last recorded one writes the file.
    recorded, later = slice(LEAST_STEPS + 1), slice(LEAST_STEPS + 2, None)
    return [
        f"{values / 1e6:.0f} M, {rows} x {length} tokens",
        f"{steps.plain_seconds(recording) * 1e3:.0f} ms",
        f"{steps.ratio_of_sums(recording, recorded):.2f}x",
        f"{steps.median_ratio(recording, later):.2f}x",
        f"{steps.median_ratio(default, later):.2f}x",
    ]


def _record_llama(path: Path, width: int, rate: float) -> None:
    """It has the layers and the parameters of Llama 3.1 405B, and is narrow enough to train."""
    torch.manual_seed(0)
    workload = graphs.llama(width=width)
    assert workload.model is not None
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=rate)
    with gradwalk.watch(workload.model, record=path):
        for _ in range(LEAST_STEPS):
            optimizer.zero_grad()
            workload.forward().backward()
            optimizer.step()


def _sizes_and_times() -> list[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        reference, faster, wider = (Path(folder, name) for name in ("a.gw", "b.gw", "c.gw"))
        _record_llama(reference, 16, 1e-4)
        _record_llama(faster, 16, 2e-4)
        _record_llama(wider, 128, 1e-4)
        assert gradwalk.compare(reference, reference).ok
        assert not gradwalk.compare(reference, faster).ok

        def seconds(candidate: Path) -> str:
            runs = [
                measure.timed(lambda: str(gradwalk.compare(reference, candidate))) for _ in range(3)
            ]
            return f"{statistics.median(runs):.1f} s"

        return [
            ("the record, at a width of 16", f"{os.path.getsize(reference) / 1e6:.1f} MB"),
            ("at a width of 128", f"{os.path.getsize(wider) / 1e6:.1f} MB"),
            ("comparing two runs that agree", seconds(reference)),
            ("comparing two that part", seconds(faster)),
        ]


def main() -> None:
    measure.table(
        "Recording a GPT-2",
        ["parameters", "plain", "recorded steps", "later steps", "a default watch"],
        (_costs(*shape) for shape in ((384, 6, 4, 128), (384, 6, 1, 32), (768, 6, 2, 128))),
    )
    measure.table("A model shaped as Llama 3.1 405B", ["what", "figure"], _sizes_and_times())
