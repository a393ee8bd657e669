"""References and their ports, which never mention gradwalk.

With --reference a program is the trusted version. As it stands it is a broken port, and with
--fixed a right one; those in healthy/ have no fault. The comments at the top are model-labelled,
and say where the two part: `# differ:` has patterns for exactly the parameters that differ.
"""

import fnmatch
import runpy
from pathlib import Path

import pytest
import torch

import gradwalk
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch
from tests.debug.compare.helpers import differing
from tests.hosts.support import run
from tests.labels import label
from tests.support import LOOPBACK, python

CASES = sorted(Path(__file__).with_name("cases").rglob("*.py"))


def has_ranks(path):
    return "torch.distributed" in path.read_text()


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.slow] * has_ranks(path), id=path.stem)
        for path in CASES
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_case(path, tmp_path, monkeypatch, capsys):
    for library in ("transformers", "deepspeed"):
        if library in path.read_text():
            pytest.importorskip(library)
    if has_ranks(path) and torch.__version__ < (2, 10):
        pytest.skip("older releases lack FSDP2 and pipelines on the CPU")

    def printed_by(flag, record=None):
        if has_ranks(path) and (flag != "--reference" or "deepspeed" in path.read_text()):
            done = (
                run("--record", record, path, flag) if record else python(path, flag, env=LOOPBACK)
            )
            assert done.returncode == 0, done.stderr
            return [line for line in done.stdout.splitlines() if line.startswith("loss")]
        monkeypatch.setattr("sys.argv", [str(path), flag])
        with Watch(Everywhere(), 3, record=str(record)) if record else torch.enable_grad():
            runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    reference, right, broken = (
        tmp_path / name for name in ("reference.gw", "right.gw", "broken.gw")
    )
    printed_by("--reference", reference)
    assert printed_by("--fixed", right) == printed_by("--fixed")
    assert (report := gradwalk.compare(reference, right)).ok, report
    if path.parent.name == "healthy":
        return

    printed_by("--broken", broken)
    report = gradwalk.compare(reference, broken)
    [group], names = report.groups, [finding.name for finding in report.findings]
    assert group.stage in label(path, "stage").split() and group.step == int(label(path, "step")), (
        report
    )
    assert f"{group.module}.".startswith(label(path, "module")), report
    if ratio := label(path, "ratio"):
        assert group.ratio == pytest.approx(float(ratio), rel=0.05)
    if patterns := label(path, "differ").split():
        assert differing(report) == {
            name for each in patterns for name in fnmatch.filter(names, each)
        }
    assert gradwalk.Report.from_json(report.to_json()) == report
