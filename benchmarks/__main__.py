"""Run the benchmarks named on the command line, or all of them."""

import argparse
import importlib
import os
import platform

import torch

SUITES = (
    "walk",
    "trace",
    "watch",
    "backward",
    "loops",
    "record",
    "audit",
    "memory",
    "scale",
    "peers",
    "sweep",
)
#: These run only if they are named.
EXTRAS = ("build", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(SUITES + EXTRAS)}")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - {*SUITES, *EXTRAS}:
        parser.error(f"no suite named {min(unknown)!r}; choose from {', '.join(SUITES + EXTRAS)}")
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, "
        f"{os.cpu_count()} cores, {platform.machine()}"
    )
    for suite in suites:
        importlib.import_module(f"benchmarks.{suite}").main()


if __name__ == "__main__":
    main()
