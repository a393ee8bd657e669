"""The options that the commands, the pytest plugin and the cell magic have in common."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from gradwalk._hosts.options import Options
from gradwalk._report.errors import CannotRun

DEFAULT_STEPS = 3


def add_for_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="parameters that are unused on purpose, such as 'pooler.*'; may be repeated",
    )
    parser.add_argument("--json", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="write the report as one web page")
    parser.add_argument(
        "--fail-on-warnings", action="store_true", help="exit with 1 if there are warnings"
    )


def add_for_watching(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=steps,
        default=DEFAULT_STEPS,
        metavar="N",
        help=f"steps of each optimizer to watch, or 'all' (default: {DEFAULT_STEPS})",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with 1 if there are findings, or else with 2 if the report is not complete",
    )


def steps(text: str) -> int | None:
    if text == "all":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 'all' nor a whole number of at least 1"
        )
    return int(text)


def prepare_files(given: argparse.Namespace) -> None:
    """Before the work, which may take long."""
    for path in filter(None, (getattr(given, "json", None), getattr(given, "html", None))):
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise CannotRun(f"cannot write {path}. Name a file in a folder that exists.")
        # If this run is killed, the last one's report must not pass for its own.
        if os.path.isfile(path) and not os.path.abspath(path).startswith(("/dev/", "/proc/")):
            Path(path).resolve().unlink(missing_ok=True)


def options_of(given: argparse.Namespace) -> Options:
    # The paths are made absolute, since the program may change folder.
    json, html = (path and os.path.abspath(path) for path in (given.json, given.html))
    return Options(given.steps, given.ignore, json, html, given.strict, given.fail_on_warnings)
