"""Reproductions of public bug reports, in cases/. Their causes and lines are model-labelled.

Each has case() and fixed(), which return (output, wanted). CAUSE is the right cause, ALSO holds
others that are as right, and `# <- cause` marks each line that may be blamed.
"""

import runpy
from pathlib import Path

import pytest

import gradwalk
from tests.support import engine_reaches

CASES = sorted(Path(__file__).with_name("cases").rglob("*.py"))
NEED_NO_TRACE = ("frozen", "derived-input", "non-leaf", "zero-gradient")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=CASES, ids=lambda path: path.stem)
def case(request):
    return load(request.param)


def load(path):
    try:
        case = runpy.run_path(str(path))
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    if "FakeStore" in case and copies_with_gradient(case["case"]):
        pytest.skip("this torch's fake process group copies with a gradient")
    return case


def copies_with_gradient(program):
    try:
        return engine_reaches(*[[t] for t in program()]) == [True]
    except RuntimeError as error:
        if "modified inplace with grad mode enabled" not in str(error):
            raise
        return True


def traced(program):
    with gradwalk.trace() as trace:
        output, wanted = program()
    return gradwalk.explain(output, wanted, trace=trace, verify=True).findings[0]


def test_cause_line_and_verdict(case):
    finding = traced(case["case"])
    assert finding.cause in (case["CAUSE"], *case.get("ALSO", ())) and finding.fix
    still_reachable = case["CAUSE"] in ("non-leaf", "zero-gradient")
    assert finding.status == ("reachable" if still_reachable else "unreachable")
    assert finding.ok == (case["CAUSE"] == "non-leaf")
    source = Path(case["__file__"]).read_text().splitlines()
    if any("# <- cause" in line for line in source):
        assert finding.file == case["__file__"] and "# <- cause" in source[finding.line - 1]


def test_no_wrong_answer_without_a_trace(case):
    finding = gradwalk.explain(*case["case"](), verify=True).findings[0]
    may_pass = () if case["CAUSE"] in NEED_NO_TRACE else ("undetermined",)
    assert finding.cause in (case["CAUSE"], *case.get("ALSO", ()), *may_pass)


def test_no_alarm_once_fixed(case):
    assert traced(case["fixed"]).ok
