"""What watching every step costs beside anomaly mode, and which of the two names the line."""

import contextlib
import io
import re
import runpy
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import gradwalk
from benchmarks import graphs, measure, walk
from gradwalk._extension.load import C
from gradwalk._session.finders import Everywhere
from gradwalk._watch import Watch

CASES = Path(__file__).parent.parent / "tests" / "checks" / "cases"
KINDS = {
    "inplace": "modified in place",
    "twice": "backward a second time",
    "nan": "NaN and Inf",
    "term": "idle loss terms",
    "leak": "kept graphs",
}


def _training(
    rows: int, length: int
) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[], None]]:
    model, ids = graphs.small_gpt2(), torch.randint(1000, (rows, length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    return model, optimizer, step


def step_cost(rows: int, length: int) -> dict[str, float]:
    """Rounds of 20 plain steps and 20 watched ones, in turn. All that a watch does is counted."""
    model, optimizer, step = _training(rows, length)

    def steps(
        count: int, manager: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> float:
        def run() -> None:
            with manager():
                for _ in range(count):
                    step()

        return measure.timed(run) / count

    def watching() -> contextlib.AbstractContextManager[object]:
        return gradwalk.watch(model, optimizer, steps=None)

    steps(3, watching)
    rounds = [
        (
            steps(20, contextlib.nullcontext),
            steps(20, watching),
            steps(2, lambda: torch.autograd.set_detect_anomaly(True)),
        )
        for _ in range(7)
    ]
    return {
        "plain": statistics.median(plain for plain, _, _ in rounds),
        "watched": statistics.median(watched / plain for plain, watched, _ in rounds),
        "anomaly": statistics.median(anomaly / plain for plain, _, anomaly in rounds),
    }


def memory_over_steps() -> list[int]:
    """The highest resident size in each 250 of 1,000 watched steps."""
    model, optimizer, step = _training(1, 32)
    sizes = []
    with gradwalk.watch(model, optimizer, steps=None) as watch:
        for _ in range(1000):
            step()
            sizes.append(measure.resident())
    assert watch.report.ok and not watch.report.warnings
    return [max(sizes[first : first + 250]) for first in range(0, 1000, 250)]


def saved_tensors(name: str) -> dict[str, float]:
    """Nanoseconds a node, each from the outputs alone and with cold caches."""
    workload = getattr(graphs, name)()
    unused, _graph = walk.stranger()
    C.Obstacles([workload.forward()], [], C.Demand.EVERYTHING)
    nodes = gradwalk.stats(workload.forward()).nodes
    walks, checks = [], []
    for _ in range(15 if nodes < 100_000 else 3):
        out = workload.forward()
        walks.append(measure.cold(lambda: gradwalk.reachable(out, unused)))  # noqa: B023
        checks.append(measure.cold(lambda: C.Obstacles([out], [], C.Demand.EVERYTHING)))  # noqa: B023
    return {
        "walk": statistics.median(walks) / nodes * 1e9,
        "check": statistics.median(checks) / nodes * 1e9,
    }


def _lines_to_edit(path: Path) -> set[int]:
    lines = path.read_text().splitlines()
    return {number for number, line in enumerate(lines, 1) if "# <- cause" in line}


def anomaly_mode_names_the_line(path: str) -> bool:
    """By the innermost line of the program in the forward traceback that it prints."""
    sys.argv = [path]
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        with torch.autograd.set_detect_anomaly(True), contextlib.suppress(RuntimeError):
            runpy.run_path(path, run_name="__main__")
    told = [
        str(each.message) for each in caught if "Traceback of forward call" in str(each.message)
    ]
    lines = re.findall(rf'File "{re.escape(path)}", line (\d+)', told[0]) if told else []
    return bool(lines) and int(lines[-1]) in _lines_to_edit(Path(path))


def gradwalk_names_the_line(path: str) -> bool:
    sys.argv = [path]
    watch = Watch(Everywhere(), None)
    with watch, contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(RuntimeError):
        runpy.run_path(path, run_name="__main__")
    lines = [group.line for group in (*watch.report.groups, *watch.report.warnings)]
    return bool(lines) and set(lines) <= _lines_to_edit(Path(path))


def lines_named() -> list[list[object]]:
    tools, rows = (anomaly_mode_names_the_line, gradwalk_names_the_line), []
    for folder, kind in KINDS.items():
        paths = sorted(map(str, (CASES / folder).glob("*.py")))
        rows.append([kind, len(paths), *(sum(map(tool, paths)) for tool in tools)])
    return rows


def main() -> None:
    sizes = {"4 x 64": (4, 64), "1 x 32": (1, 32)}
    costs = ((label, measure.isolated(step_cost, *size)) for label, size in sizes.items())
    measure.table(
        "A training step of GPT-2, 12 layers of width 128",
        ["tokens", "plain", "every step watched", "anomaly mode"],
        (
            [label, f"{c['plain'] * 1e3:.0f} ms", f"{c['watched']:.2f}x", f"{c['anomaly']:.2f}x"]
            for label, c in costs
        ),
    )
    measure.table(
        "Resident memory with every step watched",
        ["steps 1 to 250", "to 500", "to 750", "to 1,000"],
        [[f"{size / 1e6:.0f} MB" for size in measure.isolated(memory_over_steps)]],
    )
    checks = ((label, measure.isolated(saved_tensors, n)) for label, n in walk.GRAPHS.items())
    measure.table(
        "The check of saved tensors, in ns a node",
        ["graph", "whole-graph walk", "check"],
        (
            [label, f"{c['walk']:.0f}", f"{c['check']:.0f} ({c['check'] / c['walk']:.1f}x)"]
            for label, c in checks
        ),
    )
    measure.table(
        "Programs on which the line to edit is named",
        ["fault", "programs", "anomaly mode", "gradwalk"],
        measure.isolated(lines_named),
    )
