"""gradwalk beside anomaly mode and TrainCheck: the cost of each command, and the lines named."""

import contextlib
import importlib.util
import io
import os
import re
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import gradwalk
from benchmarks import graphs, measure, walk
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch
from gradwalk._walk.load import C

CASES = Path(__file__).parent.parent / "tests" / "debug" / "checks" / "cases"
KINDS = {
    "inplace": "modified in place",
    "twice": "backward a second time",
    "nan": "NaN and Inf",
    "term": "idle loss terms",
    "leak": "kept graphs",
}


def beside_traincheck() -> list[str]:
    """One program under each tool's own command; the best of 3, but for the slow TrainCheck."""
    program = str(Path(__file__).with_name("programs") / "mlp.py")
    run = ["-m", "gradwalk", "run"]
    commands = [[program], [*run, program], [*run, "--steps=all", program], [program, "anomaly"]]
    if importlib.util.find_spec("traincheck"):
        collect = ["-m", "traincheck.collect_trace", "--pyscript", "mlp.py"]
        commands.append([*collect, "--models-to-track", "model", "--output-dir", "traces"])

    def seconds(command: list[str]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(program, folder)
            env = os.environ | {"PYTHONPATH": str(CASES.parents[3]), "OMP_NUM_THREADS": "1"}
            done = subprocess.check_output(
                [sys.executable, *command], cwd=folder, env=env, text=True, stderr=subprocess.STDOUT
            )
        return float(re.findall(r"seconds a step: ([\d.]+)", done)[-1])

    plain, *others = (
        min(seconds(c) for _ in range(3 if n < 4 else 1)) for n, c in enumerate(commands)
    )
    return [f"{plain * 1e3:.2f} ms", *(f"{each / plain:.2f}x" for each in others), "-"][:5]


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
    measure.table(
        "A step of a small MLP",
        ["plain", "gradwalk run", "with --steps all", "anomaly mode", "TrainCheck"],
        [beside_traincheck()],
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
