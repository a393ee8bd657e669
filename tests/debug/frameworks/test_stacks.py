"""Real stacks on two CPU ranks. The weights before and after are the oracle."""

import concurrent.futures
import functools
import importlib.util
import json

import pytest

from gradwalk import Report
from tests.debug.checks.helpers import line_of
from tests.debug.frameworks.stacks_program import CUT_LATE, FAULTS, LATE, STACKS
from tests.support import LOOPBACK, ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stacks")]

CAUSES = {"detach": "detached", "unused head": "unused", "left out": "not-in-optimizer"}
ENV = LOOPBACK | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(library):
        store = tmp_path_factory.mktemp("gloo") / "store"

        def run(rank):
            program = ("-m", "tests.debug.frameworks.stacks_program", library, rank, store)
            return python(*program, cwd=ROOT, env=ENV, check=False, timeout=900)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            first, second = pool.map(run, (0, 1))
        rows = [json.loads(line) for line in first.stdout.splitlines() if line.startswith('["')]
        errors = first.stderr[-3000:] + second.stderr[-3000:]
        return {(row[0], row[1]): row[2:] for row in rows}, errors

    return of


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("library, stack", [(key, name) for key in STACKS for name in STACKS[key]])
def test_stack(results, library, stack, fault):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    rows, errors = results(library)
    assert (stack, fault) in rows, errors
    still, report = rows[stack, fault][0], Report.from_json(rows[stack, fault][1])
    assert report.complete and sum(not f.ok for f in report.findings) == still, report
    assert [group.cause for group in report.groups] == [CAUSES.get(fault)] * (still > 0), report
    assert (still > 0) == (fault in CAUSES)
    assert [w.cause for w in report.warnings] == ["detached"] * (fault == "idle term"), report
    for group in (*report.groups, *report.warnings) if fault in ("detach", "idle term") else ():
        assert f"# <- {fault}" in line_of(group), report
    assert fault != "healthy" or "and move" in str(report)


@pytest.mark.parametrize("stack", CUT_LATE)
def test_a_late_cut_gets_its_step_and_its_line(results, stack):
    library = "torch" if stack in STACKS["torch"] else "deepspeed"
    pytest.importorskip(library)
    rows, errors = results(library)
    assert (stack, "late detach") in rows, errors
    report = Report.from_json(rows[stack, "late detach"][1])
    [group] = report.groups
    assert (group.cause, group.step, len(group.findings)) == ("detached", LATE, 2), report
    assert "# <- detach" in line_of(group) and report.complete, report
