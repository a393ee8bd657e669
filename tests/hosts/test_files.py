"""A slip on the command line costs the user no file."""

import pytest

from gradwalk._debug.report.names import CannotRun
from gradwalk._hosts import output
from gradwalk._hosts.cli import main
from tests.hosts.support import run
from tests.support import ROOT

STORED = sorted((ROOT / "tests" / "debug" / "report" / "stored").glob("*.json"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('trained')\n")
    (tmp_path / "settings.yaml").write_text("rate: 0.1\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "old.json").write_text(STORED[0].read_text())
    (tmp_path / "link.json").symlink_to("train.py")
    return tmp_path


@pytest.mark.parametrize(
    "command, words",
    [
        ("run --html train.py", "--html took train.py"),
        ("run --json train.py settings.yaml", "--json report.json train.py"),
        ("run --json link.json train.py", "gradwalk did not write"),
        ("run --json old.json --html settings.yaml train.py", "gradwalk did not write"),
        ("run --json old.json train.py ./old.json", "also reads"),
        ("run --json old.json train.py --baseline=old.json", "also reads"),
        ("run --json old.json missing.py", "there is no file"),
        ("run --json new --html ./new train.py", "--json names too"),
        ("audit --json config.json .", "gradwalk did not write"),
    ],
)
def test_a_slip_is_refused_and_changes_no_file(folder, command, words, capsys):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(command.split()) == 2
    assert words in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.stem)
def test_the_report_of_any_release_is_replaced(tmp_path, stored):
    path = tmp_path / "report.json"
    path.write_text(stored.read_text())
    output.prepare_files({"--json": str(path)})
    assert not path.exists()


def test_json_that_only_resembles_a_report_is_kept(tmp_path):
    path = tmp_path / "data.json"
    path.write_text('{\n "schema_version": 3,\n "rows": []\n}')
    with pytest.raises(CannotRun, match="did not write"):
        output.prepare_files({"--json": str(path)})


@pytest.mark.slow
def test_a_second_run_replaces_the_reports_of_the_first(folder):
    for _ in range(2):
        assert run("--json", "r.json", "--html", "r.html", "train.py", cwd=folder).returncode == 0
    assert "Nothing was audited" in (folder / "r.html").read_text()


@pytest.mark.slow
def test_a_file_that_the_program_writes_meanwhile_is_kept(folder):
    (folder / "train.py").write_text("open('metrics.json', 'w').write('[0.9]')\n")
    result = run("--json", "metrics.json", "train.py", cwd=folder)
    assert result.returncode == 2 and "the program has written" in result.stderr
    assert (folder / "metrics.json").read_text() == "[0.9]"
