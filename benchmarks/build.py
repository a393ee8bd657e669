"""How long the first query waits for the compiler, beside the whole build."""

import os
import subprocess
import sys
import tempfile

from benchmarks import measure

QUERY = "import torch, gradwalk; x = torch.ones(1, requires_grad=True); gradwalk.reachable(-x, x)"


def seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, *arguments], os.environ | {"GRADWALK_CACHE_DIR": cache}
        return measure.timed(
            lambda: subprocess.run(command, env=env, capture_output=True, check=True)
        )


def main() -> None:
    query, whole = seconds("-c", QUERY), seconds("-m", "gradwalk", "build")
    measure.table(
        "A process with an empty cache",
        ["its first query", "gradwalk build", "ratio"],
        [[f"{query:.0f} s", f"{whole:.0f} s", f"{query / whole:.2f}"]],
    )
