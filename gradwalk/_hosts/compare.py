"""The `gradwalk compare` command, which reports where two recorded runs first differ."""

import argparse
import sys

from gradwalk._debug.compare.compare import compare
from gradwalk._debug.report.names import CannotRun
from gradwalk._hosts import output


def compare_command(given: argparse.Namespace) -> int:
    """Compare two records, print the report and return the exit code.

    The code is 0 if the runs agree, 1 if they differ and 2 if the comparison is incomplete.
    """
    output.prepare_files(
        {"--json": given.json, "--html": given.html}, [given.reference, given.candidate]
    )
    try:
        report = compare(
            given.reference, given.candidate, given.tolerance, given.ignore, dict(given.rename)
        )
    except ValueError as error:
        raise CannotRun(str(error)) from None
    output.show(report._content, sys.stdout)
    if errors := output.write_files(report._content, given.json, given.html):
        raise CannotRun(" ".join(errors))
    if report.groups:
        return 1
    return 0 if report.ok else 2
