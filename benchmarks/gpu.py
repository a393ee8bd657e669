"""Run the tests and the timings on a GPU, and print the tables for docs/limits.md and
docs/performance.md. It needs pytest, transformers and 80 GB on the card, and no network.
"""

import functools
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import gradwalk
from benchmarks import measure, steps
from benchmarks.steps import Job

ROOT = Path(__file__).parent.parent


def gpt2(rows: int, length: int) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = GPT2LMHeadModel(GPT2Config()).bfloat16(), torch.randint(50_000, (rows, length))
    return model, lambda: model(ids, labels=ids).loss


def llama(layers: int, length: int) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"intermediate_size": 14_336, "num_key_value_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)).bfloat16()
    ids = torch.randint(32_000, (1, length))
    return model, lambda: model(ids, labels=ids, use_cache=False).loss


def lstm(width: int, length: int) -> Job:
    model, x = nn.LSTM(width, width, 3), torch.randn(length, 64, width)
    return model, lambda: model(x)[0].square().mean()


JOBS: dict[str, Callable[[], Job]] = {
    "GPT-2 124M (8, 1,024)": functools.partial(gpt2, 8, 1024),
    "GPT-2 124M (1, 64)": functools.partial(gpt2, 1, 64),
    "4 layers of Llama 8B (1, 2,048)": functools.partial(llama, 4, 2048),
    "cuDNN LSTM, 3 x 512 (64, 200)": functools.partial(lstm, 512, 200),
}


def _on(device: str, make: Callable[[], Job]) -> Job:
    with torch.device(device):
        return make()


def row(
    make: Callable[[], Job], device: str = "cuda", steady_steps: int = 100, pairs: int = 5
) -> list[str]:
    def traced() -> None:
        with gradwalk.trace():
            loss()

    costs = steps.cells(
        functools.partial(steps.of_job, functools.partial(_on, device, make)),
        steady_steps,
        1,
        pairs,
    )
    model, loss = _on(device, make)
    passes = [(steps.seconds(loss), steps.seconds(traced)) for _ in range(9)]
    ratio = statistics.median(with_trace / plain for plain, with_trace in passes)
    queries = gradwalk.benchmark(loss(), model).seconds
    times = (f"{queries[method] * 1e3:.2f} ms" for method in ("gradwalk", "autograd.grad"))
    return [*costs, f"{ratio:.2f}x", *times]


def _rows() -> Iterator[list[str]]:
    for label, make in JOBS.items():
        yield [label, *row(make)]
        torch.cuda.empty_cache()


def _output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()


def _tests(marks: str) -> str:
    """pytest's last line. What has failed goes to standard error."""
    printed = _output(sys.executable, "-m", "pytest", "-q", "--disable-warnings", "-m", marks)
    print(printed, file=sys.stderr)
    return printed.rpartition("\n")[2]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This suite needs a GPU, and a build of torch for CUDA.")
    setting = [torch.cuda.get_device_name(), torch.__version__, platform.python_version()]
    commit = _output("git", "describe", "--always", "--dirty")
    results = map(_tests, ("cuda", "not (cuda or install or network)"))
    measure.table(
        "Tests, for docs/limits.md",
        ["commit", "card", "torch", "Python", "`cuda` tests", "other tests"],
        [[commit, *setting, *results]],
    )
    measure.table(
        "Times, for docs/performance.md",
        [
            "model (batch, tokens)",
            "plain",
            *steps.WAYS,
            "traced forward",
            "`reachable`",
            "`autograd.grad`",
        ],
        _rows(),
    )
