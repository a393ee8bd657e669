"""What a watch costs in real libraries, in a long run, on many ranks and beside idle code."""

import dataclasses
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwalk
from benchmarks import graphs, measure
from gradwalk._debug.checks import judgement, replicas
from gradwalk._debug.evidence import frameworks
from gradwalk._debug.log import log
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch

PROGRAMS = {"botorch": "botorch_rounds", "stable_baselines3": "sac", "deepspeed": "zero"}
RANKS = 1024


def _train(model: nn.Module, loss: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def in_library(program: str) -> list[str]:
    """Return the CPU seconds of the loop, which the program prints, and the ratios to those.

    The three ways share one core at the same time, so that a machine's drift hits all alike.
    """
    path = Path(__file__).with_name("programs") / f"{program}.py"
    env = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    tools = [(), ("-m", "gradwalk", "run"), ("-m", "gradwalk", "run", "--steps=all")]
    core = {min(os.sched_getaffinity(0))}

    def seconds() -> list[float]:
        started = [
            subprocess.Popen(
                [sys.executable, *tool, path],
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            for tool in tools
        ]
        for process in started:
            os.sched_setaffinity(process.pid, core)
        return [float(process.communicate()[0].split()[-1]) for process in started]

    rounds = [seconds() for _ in range(5)]
    ratios = [statistics.median(each[way] / each[0] for each in rounds) for way in (1, 2)]
    return [
        f"{statistics.median(each[0] for each in rounds):.1f} s",
        *(f"{r:.2f}x" for r in ratios),
    ]


def merge_of_ranks(ranks: int) -> list[float]:
    """One real log of the 405B's 1,137 weights, sent by every rank; one weight of the last drifts.

    Returns the bytes of a rank's own part and of the common part, and the seconds to judge all.
    """
    frameworks.world = lambda: frameworks.World(0, ranks, None)
    workload = graphs.llama()
    assert workload.model
    with Watch(Everywhere(), 3) as watch:
        _train(workload.model, workload.forward, 8)
    common, own = watch._log.dump()
    start, shared = time.perf_counter(), log.load(common)
    logs = {rank: dataclasses.replace(shared, of_rank=log.load(own)) for rank in range(ranks)}
    drifted = logs[ranks - 1].of_rank[replicas.__name__]
    for checksums in (*drifted.by_step.values(), drifted.final):
        checksums[min(checksums)] += 1
    content = judgement.of_ranks(logs, ())
    assert [(g.cause, len(g.findings)) for g in content.groups] == [("ranks-diverged", 1)]
    return [len(own), len(common), time.perf_counter() - start]


def beside_idle_code(functions: int) -> float:
    """Seconds for 1,000 watched steps whose loss logs a number, beside so much dead code."""
    code = (
        "def loss(model):\n    y = model[0](x)\n    log.append(model[1](y).item())\n    return y\n"
    )
    code += "".join(f"def f{n}(a):\n    return [k + {n} for k in a]\n" for n in range(functions))
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(1, 1)])
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(code, file=file, flush=True)
        scope: dict[str, Any] = {"x": torch.ones(4), "log": []}
        exec(compile(code, file.name, "exec"), scope)
        with gradwalk.watch(model, steps=None):
            return measure.timed(lambda: _train(model, lambda: scope["loss"](model), 1000))


def beside_other_models(count: int) -> float:
    """Seconds for one watched step of each of so many live models, as in federated learning."""
    with Watch(Everywhere(), None):
        models = [nn.Linear(2, 1) for _ in range(count)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        start = time.perf_counter()
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.ones(2)).backward()
            optimizer.step()
        return (time.perf_counter() - start) / count


def main() -> None:
    installed = {name: each for name, each in PROGRAMS.items() if importlib.util.find_spec(name)}
    measure.table(
        "CPU time of a real loop",
        ["library", "python", "gradwalk run", "with --steps all"],
        ([name, *in_library(program)] for name, program in installed.items()),
    )
    beside_idle_code(0)
    own, common, seconds = measure.isolated(merge_of_ranks, RANKS)
    measure.table(
        "Growth",
        ["what", "figure"],
        [
            [
                "a step beside 500 idle functions",
                f"{beside_idle_code(500) / beside_idle_code(0):.2f}x",
            ],
            [
                "a step among 300 models, not 30",
                f"{beside_other_models(300) / beside_other_models(30):.2f}x",
            ],
            ["bytes of each rank; common to all", f"{own:,}; {common:,}"],
            [f"judging {RANKS:,} ranks", f"{seconds:.1f} s"],
        ],
    )
