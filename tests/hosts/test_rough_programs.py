"""What a program does to its folders, its script and its workers must not cost the report."""

import pytest

from tests.hosts.support import reported, run
from tests.support import python

pytestmark = pytest.mark.slow


def causes(report):
    return [group.cause for group in report.groups]


def test_it_deletes_its_working_directory(loop, tmp_path):
    path = loop("""
        import tempfile
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            train()
    """)
    result, report = reported(tmp_path, "--strict", path)
    assert result.returncode == 1 and report.complete and causes(report) == ["detached"]


@pytest.mark.parametrize("has_child", [False, True])
def test_it_empties_its_scratch_folder(has_child, loop, tmp_path):
    path = loop(f"""
        import shutil, subprocess
        if {has_child}:
            subprocess.run([sys.executable, "-c", "sum(range(10**7))"])
        shutil.rmtree(os.environ["TMPDIR"])
        train()
    """)
    (tmp_path / "scratch").mkdir()
    _, report = reported(tmp_path, path, env={"TMPDIR": str(tmp_path / "scratch")}, fresh=True)
    assert causes(report) == ["detached"] and report.complete != has_child


def test_it_chooses_its_own_scratch_folder(script, tmp_path):
    path = script(f"""
        import os, tempfile, torch
        os.environ["TMPDIR"] = {str(tmp_path)!r}
        print(tempfile.gettempdir())
    """)
    assert run(path, fresh=True).stdout == python(path, fresh=True).stdout == f"{tmp_path}\n"


def test_it_terminates_the_workers_of_a_pool(loop):
    path = loop("""
        import multiprocessing
        def trial(number):
            train(cut=False, steps=2)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(trial, range(6))
    """)
    result = run("--strict", path)
    assert result.returncode == 0, result.stderr


def test_it_is_edited_while_it_runs(loop):
    path = loop("""
        text = open(__file__).read()
        with open(__file__, "w") as file:
            file.write("# for the next run\\n" * 3 + text)
        train()
    """)
    assert "h.detach() if cut" in run(path).stderr
