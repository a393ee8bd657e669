"""Whole programs that never mention gradwalk. See tests/labels.py for their comments.

Each is broken as it stands and healthy with --fixed, except those in healthy/. `# <- victim` marks
the op that saved the tensor, and `# <- freed` the earlier pass.
"""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gradwalk._debug.log.log import Extras
from tests.debug.checks.helpers import is_clean, line_of, watched
from tests.hosts.support import reported
from tests.labels import assert_as_labelled, label

CASES = Path(__file__).with_name("cases")
PROGRAMS = sorted(CASES.glob("*/*.py"))
CAUSES = {"inplace": "modified-in-place", "twice": "freed-graph", "nan": "non-finite"}
ERRORS = {"inplace": "modified by an inplace operation", "twice": "a second time"}


def clamp_passes_a_gradient_at_its_bound():
    x = torch.ones(1, requires_grad=True)
    return bool(torch.autograd.grad(x.clamp(-1, 1), x)[0])


def backward_takes_a_double_target():
    x = torch.ones(1, requires_grad=True)
    with contextlib.suppress(RuntimeError):
        return bool(torch.autograd.grad(F.huber_loss(x, x.detach().double()), x))
    return False


#: Programs that a newer torch has made healthy.
IS_HEALTHY = {
    "acos_of_cosine_clamped_to_one": lambda: not clamp_passes_a_gradient_at_its_bound(),
    "box_targets_arrive_as_float64": backward_takes_a_double_target,
}


def skip_without_libraries(path):
    for library in ("peft", "transformers"):
        if f"import {library}" in path.read_text():
            pytest.importorskip(library)


def report_on(path, program, is_fixed=False):
    skip_without_libraries(path)
    if path.stem in IS_HEALTHY and IS_HEALTHY[path.stem]():
        pytest.skip("the program is healthy on this torch")
    steps = None if "--steps all" in label(path, "options") else 3
    raises = None if is_fixed else label(path, "raises") or ERRORS.get(path.parent.name)
    extras = {key: key.replace("_", "-") in label(path, "options") for key in Extras._fields}
    return watched(program, steps, raises, **extras)


def check(path, report):
    kind, text = path.parent.name, path.read_text()
    shown_as = "warning" if kind in ("leak", "term") else "failure"
    [group] = assert_as_labelled(path, report, CAUSES.get(kind, "kept-graph"), shown_as)
    assert (*report.groups, *report.warnings) == (group,) and report.complete, report
    for mark, role in (("victim", "saved"), ("freed", "freed")):
        assert f"# <- {mark}" not in text or f"# <- {mark}" in line_of(group.places[role]), report
    assert str(group.cause) in str(report) and str(group.cause) in report.to_html()


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_case(path, monkeypatch, capsys):
    def program(*flags):
        monkeypatch.setattr("sys.argv", [str(path), *flags])
        return lambda: runpy.run_path(str(path), run_name="__main__")

    skip_without_libraries(path)
    program("--fixed")()
    plain = capsys.readouterr().out
    assert is_clean(report_on(path, program("--fixed"), is_fixed=True))
    assert capsys.readouterr().out == plain
    if path.parent.name != "healthy":
        check(path, report_on(path, program()))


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
