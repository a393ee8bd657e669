"""Whole programs that never mention gradwalk. See tests/labels.py for their comments.

Each is broken as it stands and healthy with --fixed, except those in healthy/. They need a process
of their own; those that do not are in tests/debug/checks/cases.
"""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

from tests.hosts.support import reported
from tests.labels import assert_as_labelled, label
from tests.support import HAS_FSDP2, LOOPBACK, python

pytestmark = pytest.mark.slow

CASES = sorted(Path(__file__).with_name("cases").rglob("*.py"))


#: Some releases of gloo print a line for each rank. The pieces of those lines may mix.
GLOO_BANNERS = re.compile(
    r"\[Gloo\] Rank (?:\[Gloo\] Rank | is connected to | peer ranks\. "
    r"|Expected number of connected peer ranks is : |\d|\n)*"
)


def without_gloo_banners(output):
    """Remove exactly one line for each banner, so that all of the program's own output stays."""

    def what_follows(match):
        return match[0].split("\n", match[0].count("[Gloo]"))[-1]

    return GLOO_BANNERS.sub(what_follows, output)


def test_only_gloos_banners_are_removed():
    banner = (
        "[Gloo] Rank 0 is connected to 1 peer ranks. "
        "Expected number of connected peer ranks is : 1\n"
    )
    assert without_gloo_banners(f"{banner}7\nloss\n{banner}{banner}8\n") == "7\nloss\n8\n"


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, tmp_path):
    text = path.read_text()
    for library in ("lightning", "numpy", "deepspeed"):
        if f"import {library}" in text and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if "fully_shard" in text and not HAS_FSDP2:
        pytest.skip("needs FSDP2 on the CPU")
    if "pipelining" in text and torch.__version__ < (2, 10):
        pytest.skip("older releases hang or die in these pipelines, even with no watch")
    if path.stem == "pipeline_stage_detaches_its_input" and torch.__version__ < (2, 13):
        pytest.skip("older releases raise where a stage has no gradient to send")
    options = label(path, "options").split()
    plain = python(path, cwd=tmp_path, check=False, env=LOOPBACK | {"OMP_NUM_THREADS": "1"})
    result, report = reported(tmp_path, *options, path)
    assert result.returncode == plain.returncode, result.stderr
    assert without_gloo_banners(result.stdout) == without_gloo_banners(plain.stdout)
    if path.parent.name != "healthy":
        assert_as_labelled(path, report)
        _, report = reported(tmp_path, *options, path, "--fixed")
    assert report.ok and not report.warnings, report
