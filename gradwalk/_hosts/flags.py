"""The options that the commands, the pytest plugin and the cell magic have in common."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from gradwalk._hosts.options import SWITCHES, Options
from gradwalk._report.finding import Cause
from gradwalk._session.defaults import DEFAULT_STEPS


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
    add_extras(parser.add_argument, "--")


def add_extras(add: Callable[..., object], prefix: str) -> None:
    """For argparse and for pytest."""
    switches = {
        "all-cuts": "warn of every cut between a trained parameter and the loss",
        "verify": "compare custom backwards and recomputations with their forward pass",
        "verbose": "show the notes of a clean run, and which weights are frozen or tied",
    }
    for name, words in switches.items():
        add(prefix + name, action="store_true", help=words)
    add(
        f"{prefix}ignore-cause",
        action="append",
        default=[],
        type=_cause,
        metavar="CAUSE",
        help="leave out the findings and warnings that have this cause; may be repeated",
    )


def _cause(text: str) -> str:
    if text not in list(Cause):
        raise argparse.ArgumentTypeError(f"{text!r} is no cause. Choose from {', '.join(Cause)}")
    return text


def steps(text: str) -> int | None:
    if text == "all":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 'all' nor a whole number of at least 1"
        )
    return int(text)


def options_of(given: argparse.Namespace) -> Options:
    # The paths are made absolute, since the program may change folder.
    json, html = (path and os.path.abspath(path) for path in (given.json, given.html))
    more = {name: getattr(given, name) for name in (*SWITCHES, "ignore_cause")}
    return Options(given.steps, given.ignore, json, html, **more)
