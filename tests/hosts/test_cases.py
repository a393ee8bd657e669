"""Whole programs that never mention gradwalk. Their causes and lines are model-labelled.

Each is broken as its `# expect:` comment says, at a line marked `# <- cause`, and healthy with
--fixed. They need a process of their own; those that do not are in tests/checks/cases.
"""

import re
from pathlib import Path

import pytest

from tests.hosts.support import reported
from tests.support import LOOPBACK, blamed_lines, python

pytestmark = pytest.mark.slow

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))


def outcome(process):
    """Some releases of gloo print a line for each rank, in any order."""
    return re.sub(r"\[Gloo\].*\n*", "", process.stdout), process.returncode


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, tmp_path):
    text = path.read_text()
    for library in ("lightning", "numpy"):
        if f"import {library}" in text:
            pytest.importorskip(library)
    causes, options = (
        " ".join(re.findall(f"^# {key}: (.*)", text, re.MULTILINE)).split()
        for key in ("expect", "options")
    )
    plain = python(path, cwd=tmp_path, check=False, env=LOOPBACK | {"OMP_NUM_THREADS": "1"})
    result, report = reported(tmp_path, *options, path)
    assert outcome(result) == outcome(plain), result.stderr
    assert report.groups and all(group.cause in causes for group in report.groups), report
    marked = ["# <- cause" in line for line in blamed_lines(report)]
    assert "# <- cause" not in text or marked == [True] * len(report.groups), report
    _, report = reported(tmp_path, *options, path, "--fixed")
    assert report.ok and not report.warnings, report
