"""`pytest --gradwalk`, mostly on programs/suite.py, and in this process where that will do."""

import contextlib
import gc
import io
import queue
import shutil
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradwalk import Report
from gradwalk._debug.checks import judgement
from gradwalk._debug.session import tracing
from gradwalk._debug.torch_ import patches
from gradwalk._walk import load
from gradwalk._walk.build import BuildError
from gradwalk._walk.load import C
from tests.hosts.support import run
from tests.support import python

pytestmark = pytest.mark.xdist_group("pytest")

SUITE = Path(__file__).with_name("programs") / "suite.py"
PLUGIN = ["-p", "gradwalk._hosts.pytest.plugin", "-p", "no:cacheprovider", "--strict-markers"]
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
needs_subtests = pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Outside the project, whose settings would apply."""
    return Path(shutil.copy(SUITE, tmp_path_factory.mktemp("suite") / "test_suite.py"))


class Recorder:
    def __init__(self):
        self.reports = {}

    def pytest_runtest_logreport(self, report):
        """Keeps a test's first failure, and else the report of its call."""
        name = report.nodeid.rpartition("::")[2]
        is_telling = report.when == "call" or not report.passed
        if is_telling and not (name in self.reports and self.reports[name].failed):
            self.reports[name] = report


def inline(suite, *arguments):
    recorder, printed = Recorder(), io.StringIO()
    options = [*PLUGIN, "--import-mode=importlib", "--capture=sys", "--tb=short"]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        code = pytest.main([*options, *arguments, str(suite)], plugins=[recorder])
    sys.modules.pop(suite.stem, None)
    return types.SimpleNamespace(code=code, reports=recorder.reports, printed=printed.getvalue())


def patched():
    gc.collect()
    return [
        list(patches.around_backward.listeners),
        torch.optim.Optimizer.add_param_group,
        torch.no_grad.__enter__,
        threading.Thread.start,
        queue.Queue._put,
        [*_global_optimizer_pre_hooks, *_global_optimizer_post_hooks],
        C.traces_of_thread(),
    ]


@pytest.fixture(scope="module")
def watched(suite):
    before = patched()
    result = inline(suite, "--gradwalk")
    result.patches = before, patched()
    return result


def result_of(report):
    return getattr(report, "gradwalk", [None])[0]


@pytest.mark.parametrize(
    "name",
    [
        "test_healthy",
        "test_healthy_after_a_cut",
        "test_healthy_beside_a_reference",
        "test_healthy_and_expects_an_error",
        "test_unit_healthy",
        "test_shared[before]",
        "test_shared[after]",
        "test_uses_watch",
        "test_ignores_both",
    ],
)
def test_sound_training_is_audited_and_passes(watched, name):
    assert watched.reports[name].passed and result_of(watched.reports[name]) == "clean"


@pytest.mark.parametrize(
    "name",
    [
        "test_no_training",
        "test_no_training_and_a_nan",
        "test_expects_an_error",
        "test_unit_expects_an_error",
        "test_uses_audit_and_explain",
        "test_opts_out",
    ],
)
def test_the_rest_pass_and_do_not_count_as_audited(watched, name):
    report = watched.reports[name]
    assert report.passed and result_of(report) is None and not report.sections


@pytest.mark.parametrize(
    "name",
    [
        "test_cut",
        "test_cut_with_no_optimizer",
        "test_cut_on_a_thread",
        "test_cut_in_a_global_model",
        "test_cut_and_expects_an_error",
        "test_unit_cut",
        "test_shared[cut]",
        "test_cut_in_a_fixtures_forward_pass",
        "test_cut_in[test]",
        "test_cut_in[fixture]",
        "test_late_cut",
        "test_late_cut_with_all_steps",
    ],
)
def test_a_cut_fails_its_test_with_the_diagnosis(watched, name):
    report = watched.reports[name]
    said = report.longreprtext
    assert report.failed and said.startswith("gradwalk: 2 of 4 parameters get no gradient")
    assert "| return self.head(h.detach() if" in said and "cut off  body.weight, body.bias" in said
    assert ("a fixture of the test" in said) == (name == "test_cut_in[fixture]")


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("test_cut_in_a_second_model", "cut off  second.body.weight, second.body.bias"),
        ("test_unused_with_an_optimizer_of_its_own", "cut off  spare"),
        ("test_nan", "The result of sqrt() is finite"),
        ("test_ignores_one", "cut off  body.bias "),
        ("test_warning_that_fails", "warning: kept-graph"),
    ],
)
def test_so_do_other_findings(watched, name, part):
    assert watched.reports[name].failed and part in watched.reports[name].longreprtext


@pytest.mark.parametrize(
    ("name", "error", "diagnosis"),
    [
        ("test_raises_in_backward", "inplace operation", "| h += 1"),
        ("test_unit_raises", "inplace operation", "| h += 1"),
        ("test_raises_in_a_fixture", "inplace operation", "| h += 1"),
        pytest.param("test_raises_in_a_subtest", "inplace", "| h += 1", marks=needs_subtests),
        ("test_raises_for_lack_of_a_graph", "does not require grad", "| model(X).detach()"),
        ("test_raises_an_assertion_after_a_cut", "assert None is not None", "cut off  body."),
        ("test_raises_something_else", "KeyError", ""),
        ("test_raises_and_the_model_is_gone", "does not require grad", ""),
    ],
)
def test_a_failing_test_keeps_its_error_and_gains_the_diagnosis(watched, name, error, diagnosis):
    own, _, added = watched.reports[name].longreprtext.partition("\ngradwalk: ")
    assert error in own and diagnosis in added and bool(added) == bool(diagnosis)
    assert "OTHER_MODEL" not in added and result_of(watched.reports[name]) != "clean"


def test_xfail_and_skip_hold(watched):
    assert watched.reports["test_xfail"].skipped and watched.reports["test_xfail"].wasxfail
    assert watched.reports["test_skips_itself"].skipped
    assert watched.reports["test_is_skipped"].skipped


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("test_warning", "warning: kept-graph"),
        ("test_incomplete", "The optimizer of second took no step"),
        ("test_model_is_gone", "Keep it in a variable"),
    ],
)
def test_what_fails_no_test_is_in_the_summary(watched, name, part):
    shown = watched.printed.partition("= gradwalk =")[2].partition(f"::{name}\n")[2]
    assert watched.reports[name].passed and part in shown.partition("::")[0]


def test_bare_tensors_are_audited_too(watched):
    assert result_of(watched.reports["test_no_model"]) == "clean"


def test_the_summary_counts_only_what_was_audited(watched):
    results = [result_of(report) for report in watched.reports.values()]
    audited = len(results) - results.count(None)
    assert f"Audited {audited} of {len(results)} tests: " in watched.printed
    assert ", 10 clean.\n" in watched.printed and watched.code == 1


@pytest.mark.parametrize("name", ["keyword", "skip", "steps", "ignore", "enabled"])
def test_a_bad_marker_names_the_argument_and_the_remedy(watched, name):
    report = watched.reports[f"test_bad_marker[{name}]"]
    mistake, _, remedy = report.longreprtext.partition(". Pass ")
    assert report.failed and name in mistake and remedy and "hidden" not in remedy


def test_no_patch_is_left(watched):
    assert watched.patches[0] == watched.patches[1]


def test_nor_after_an_interrupt_and_nothing_is_kept_alive(tmp_path):
    code = """
import gc, weakref, pytest, torch
refs = []
def test_trains():
    model = torch.nn.Linear(2, 1)
    optimizer, loss = torch.optim.SGD(model.parameters()), model(torch.ones(2))
    loss.backward()
    optimizer.step()
    refs.extend(map(weakref.ref, (model, model.weight, optimizer, loss)))
def test_all_is_gone():
    gc.collect()
    assert [ref() for ref in refs] == [None] * 4
def test_stops():
    raise KeyboardInterrupt
"""
    (tmp_path / "test_stop.py").write_text(code)
    before = patched()
    result = inline(tmp_path / "test_stop.py", "--gradwalk")
    assert result.code == pytest.ExitCode.INTERRUPTED and "2 passed" in result.printed
    assert patched() == before


def test_without_the_flag_nothing_is_watched(suite):
    result = inline(suite, "--gradwalk-strict", "-k", "not raises")
    assert result.code == 0 and "= gradwalk =" not in result.printed


@pytest.mark.parametrize(
    ("option", "name", "code"),
    [
        ("--gradwalk-ignore=body.*", "test_unit_cut", 0),
        ("--gradwalk-steps=all", "test_late_cut", 1),
        ("--gradwalk-fail-on-warnings", "test_warning", 1),
        ("--gradwalk-strict", "test_incomplete", 1),
        ("--gradwalk-strict", "test_no_model", 0),
    ],
)
def test_options(suite, option, name, code):
    result = inline(suite, "--gradwalk", option, "-k", name)
    assert result.reports[name].failed == bool(code)


def test_a_bad_option_names_itself(suite):
    result = inline(suite, "--gradwalk", "--gradwalk-steps=0")
    assert result.code == pytest.ExitCode.USAGE_ERROR
    assert "--gradwalk-steps: '0' is neither 'all' nor" in result.printed


def test_no_training_is_no_all_clear(suite):
    result = inline(suite, "--gradwalk", "-k", "no_training")
    assert result.code == 0 and "Nothing was audited" in result.printed


@pytest.mark.parametrize("place", [(tracing, "Evidence"), (judgement, "of_loop")])
def test_a_fault_of_gradwalks_fails_no_test_and_is_no_all_clear(suite, monkeypatch, place):
    monkeypatch.setattr(*place, None)
    result = inline(suite, "--gradwalk", "-k", "test_unit_cut")
    assert result.code == 0 and "a fault of its own" in result.printed
    assert "Audited 1 of 1 test: 1 incomplete." in result.printed


def test_without_the_extension_no_test_runs(suite, monkeypatch):
    def fail():
        raise BuildError("gradwalk needs a C++ compiler.")

    monkeypatch.setattr(load, "extension", fail)
    result = inline(suite, "--gradwalk")
    assert result.code == pytest.ExitCode.USAGE_ERROR and not result.reports
    assert "needs a C++ compiler" in result.printed


@pytest.mark.slow
def test_under_xdist(suite):
    pytest.importorskip("xdist")
    chosen = "test_unit_ or test_incomplete"
    options = [*PLUGIN, "-p", "xdist.plugin", "-n1", "--gradwalk", "--tb=short", "-k", chosen]
    printed = python("-m", "pytest", *options, cwd=suite.parent, env=ALONE, check=False).stdout
    assert "cut off  body.weight" in printed and "| h += 1" in printed and "took no step" in printed
    assert "Audited 4 of 5 tests: 2 with findings, 1 incomplete, 1 clean." in printed


@pytest.mark.slow
def test_run_points_to_the_plugin_and_gives_no_all_clear(suite):
    tests = [f"{suite.name}::test_{name}" for name in ("healthy", "raises_something_else")]
    result = run("--json", "r.json", "-m", "pytest", *tests, cwd=suite.parent, env=ALONE)
    assert result.returncode == 1 and "1 failed, 1 passed" in result.stdout
    assert "Run `pytest --gradwalk`" in " ".join(result.stderr.split())
    assert "All " not in result.stderr and "died" not in result.stderr
    assert not Report.from_json((suite.parent / "r.json").read_text()).complete
