"""Whole programs that never mention gradwalk. Their causes and lines are model-labelled.

Each is broken as it stands and healthy with --fixed, except those in healthy/. `# <- cause` marks
the lines that may be blamed, `# <- victim` the op that saved the tensor, and `# <- freed` the
earlier pass.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.checks.helpers import is_clean, line_of, watched
from tests.hosts.support import reported

CASES = Path(__file__).with_name("cases")
CAUSES = {"inplace": "modified-in-place", "twice": "freed-graph", "nan": "non-finite"}
ERRORS = {"inplace": "modified by an inplace operation", "twice": "a second time"}


def clamp_passes_a_gradient_at_its_bound():
    x = torch.ones(1, requires_grad=True)
    return bool(torch.autograd.grad(x.clamp(-1, 1), x)[0])


def check(path, report):
    kind, text = path.parent.name, path.read_text()
    expected = re.findall("^# expect: (.*)", text, re.MULTILINE) or [CAUSES.get(kind, "kept-graph")]
    [group] = (*report.groups, *report.warnings)
    assert group.cause in expected and "# <- cause" in line_of(group), report
    assert report.ok == (kind not in CAUSES) and report.complete
    for mark, role in (("victim", "saved"), ("freed", "freed")):
        assert f"# <- {mark}" not in text or f"# <- {mark}" in line_of(group.places[role]), report
    assert str(group.cause) in str(report) and str(group.cause) in report.to_html()


@pytest.mark.parametrize("path", sorted(CASES.glob("*/*.py")), ids=lambda path: path.stem)
def test_case(path, monkeypatch, capsys):
    if path.stem == "acos_of_cosine_clamped_to_one" and not clamp_passes_a_gradient_at_its_bound():
        pytest.skip("the program is healthy on this torch")
    steps = None if "# options: --steps all" in path.read_text() else 3

    def program(*flags):
        monkeypatch.setattr("sys.argv", [str(path), *flags])
        return lambda: runpy.run_path(str(path), run_name="__main__")

    program("--fixed")()
    plain = capsys.readouterr().out
    assert is_clean(watched(program("--fixed"), steps))
    assert capsys.readouterr().out == plain
    if path.parent.name != "healthy":
        check(path, watched(program(), steps, ERRORS.get(path.parent.name)))


@pytest.mark.parametrize(
    "name, flags, code",
    [
        ("inplace/critic_stepped_before_actor_backward", [], 1),
        ("nan/sqrt_of_distance_between_duplicate_samples", ["--strict"], 1),
        ("term/hierarchy_penalty_from_argmax", ["--strict"], 0),
        ("leak/epoch_total_sums_loss_tensors", ["--fail-on-warnings"], 1),
    ],
)
@pytest.mark.slow
def test_the_command_says_the_same(name, flags, code, tmp_path):
    path = CASES / f"{name}.py"
    result, report = reported(tmp_path, *flags, path)
    check(path, report)
    assert result.returncode == code and "gradwalk: " + str(report)[:20] in result.stderr
