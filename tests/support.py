"""The oracle, and ways to run a program on its own."""

import linecache
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from tests import fork_server

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
#: On older releases, FSDP2 needs a GPU.
HAS_FSDP2 = hasattr(torch.cpu.Stream, "record_event")


def leaf(*shape, **options):
    return torch.rand(shape or (3,), **options).requires_grad_()


def engine_reaches(outputs, inputs):
    """What torch.autograd.grad says, with False where it would refuse a tensor without grad."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    outputs = [output for output in outputs if output.requires_grad]
    inputs = list(inputs)
    asked = [x for x in inputs if x.requires_grad]
    if not outputs or not asked:
        return [False] * len(inputs)
    seeds = [y.detach() if y.is_sparse else torch.ones_like(y) for y in outputs]
    grads = iter(torch.autograd.grad(outputs, asked, seeds, retain_graph=True, allow_unused=True))
    return [x.requires_grad and next(grads) is not None for x in inputs]


def python(*arguments, cwd=None, env=None, check=True, timeout=300, fresh=False, **options):
    """Run a program with the checkout importable.

    Unless it is `fresh`, its interpreter has imported torch already, and any modules in `preload`.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    words, env = list(map(str, arguments)), {**os.environ, "PYTHONPATH": path, **(env or {})}
    if fresh:
        options |= {"cwd": cwd, "env": env, "timeout": timeout}
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    else:
        result = fork_server.run(words, cwd, env, timeout, **options)
    assert not check or result.returncode == 0, f"exit {result.returncode}\n{result.stderr[-4000:]}"
    return result


def run_code(code, **options):
    return python("-c", textwrap.dedent(code), **options)


def failures(report):
    return {finding.name: finding.cause for finding in report.findings if not finding.ok}


def assert_agrees_with_backward(report, model, loss):
    model.zero_grad()
    loss.backward()
    filled = {name: p.grad is not None for name, p in model.named_parameters()}
    assert {name: report[name].status == "reachable" for name in filled} == filled
    assert all(finding.status != "unknown" for finding in report.findings)


def blamed_lines(report):
    """The source of each group's line, for those that have one."""
    return [linecache.getline(g.file, g.line).strip() for g in report.groups if g.line]
