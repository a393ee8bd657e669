"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import gradwalk
from gradwalk._build import BuildError
from gradwalk._native import extension


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradwalk", description=gradwalk.__doc__)
    parser.add_argument("--version", action="version", version=f"gradwalk {gradwalk.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the C++ extension now, not on first use")
    parser.parse_args(argv)
    try:
        print(f"gradwalk: ready, using {extension().__file__}")
    except BuildError as error:
        print(error, file=sys.stderr)
        return 2
    return 0
