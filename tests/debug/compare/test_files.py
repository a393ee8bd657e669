"""A record's file, and the commands that write and read it."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import gradwalk
from gradwalk._debug.compare import record
from gradwalk._hosts.cli import main
from tests.debug.compare.helpers import differing, net, recorded, wrong_by_the_engine
from tests.hosts.support import LOOP, run

STORED = sorted(Path(__file__).with_name("stored").glob("*.gw"))


@pytest.fixture
def reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return recorded(tmp_path / "reference.gw")


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.stem)
def test_what_a_release_recorded_can_be_compared_with_a_run_of_today(stored, tmp_path):
    """Never regenerate these files: each stands for the records that users have kept."""
    assert (report := gradwalk.compare(stored, recorded(tmp_path / "port.gw"))).ok, report
    report = gradwalk.compare(stored, recorded(tmp_path / "port.gw", net(is_broken=True)))
    assert differing(report) == wrong_by_the_engine() and report.groups[0].module == "blocks.1.act"


def with_header(data, **changes):
    with np.load(io.BytesIO(data)) as members:
        arrays = dict(members)
    header = json.loads(arrays["gradwalk-record"].tobytes()) | changes
    arrays["gradwalk-record"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def with_a_pickle(data):
    with np.load(io.BytesIO(data)) as members:
        np.savez(file := io.BytesIO(), **dict(members) | {"weights": np.array([Touch()])})
    return file.getvalue()


@pytest.mark.parametrize(
    "spoil, says",
    [
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: data[:-30_000] + b"\xff" * 8 + data[-29_992:], "is damaged"),
        (lambda data: with_header(data, parameters=[]), "does not fit its header"),
        (with_a_pickle, "is damaged"),
        (lambda data: with_header(data, version=99), "Upgrade gradwalk"),
        (lambda data: b"print(1)", "is not a gradwalk record"),
        (lambda data: b"", "is not a gradwalk record"),
    ],
)
def test_a_bad_file_gets_one_line(reference, spoil, says, capsys):
    Path("bad.gw").write_bytes(spoil(reference.read_bytes()))
    assert main(["compare", "reference.gw", "bad.gw"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert says in line and "bad.gw" in line and not Path("touched").exists()


def test_exit_codes_and_files(reference, tmp_path, capsys):
    recorded(tmp_path / "broken.gw", net(is_broken=True))
    recorded(tmp_path / "short.gw", steps=2)
    recorded(tmp_path / "other.gw", nn.Sequential(nn.Linear(7, 3)))
    codes = {"reference.gw": 0, "broken.gw": 1, "short.gw": 2, "other.gw": 2, "missing.gw": 2}
    assert {name: main(["compare", "reference.gw", name]) for name in codes} == codes
    assert "different models" in capsys.readouterr().err.splitlines()[0]
    assert (
        main(["compare", "reference.gw", "broken.gw", "--json", "r.json", "--html", "r.html"]) == 1
    )
    assert gradwalk.Report.from_json(Path("r.json").read_text()) == gradwalk.compare(
        reference, "broken.gw"
    )
    assert "each stage" in Path("r.html").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "run --record train.py settings.yaml",
        "run --json reference.gw train.py",
        "run --record reference.gw train.py reference.gw",
        "compare reference.gw reference.gw --json reference.gw",
    ],
)
def test_no_command_replaces_a_file_of_another_kind(reference, tmp_path, command):
    Path("train.py").write_text("print(1)")
    Path("settings.yaml").write_text("rate: 1")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(command.split()) == 2
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_watch_refuses_to_replace_another_file(tmp_path):
    (script := tmp_path / "train.py").write_text("print(1)")
    with pytest.raises(ValueError, match="record would overwrite"):
        gradwalk.watch(net(), record=script)


def test_a_write_that_fails_leaves_no_file(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(record.os, "fsync", fsync)
    model = net()
    with gradwalk.watch(model, record=tmp_path / "run.gw") as watch:
        model(model.stem.weight.detach()).sum().backward()
    assert not list(tmp_path.iterdir()) and "No space left" in " ".join(str(watch.report).split())


def test_the_size_does_not_depend_on_the_width(tmp_path):
    def tables(width):
        model = nn.Sequential(nn.Linear(7, width), nn.Linear(width, 3))
        with zipfile.ZipFile(recorded(tmp_path / "run.gw", model)) as file:
            return [member.file_size for member in file.infolist()[1:]]

    assert tables(4) == tables(4000)


@pytest.mark.slow
def test_a_program_that_never_trains_gets_no_record_and_exit_code_2(reference):
    Path("idle.py").write_text("import torch")
    done = run("--record", "reference.gw", "idle.py", cwd=reference.parent)
    assert done.returncode == 2 and "did not write" in done.stderr and not reference.exists()


@pytest.mark.slow
def test_the_record_is_there_before_a_long_run_ends(tmp_path):
    (tmp_path / "train.py").write_text(LOOP + "train(steps=12); os.kill(os.getpid(), 9)")
    assert (
        run(
            "--record", "run.gw", "train.py", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}
        ).returncode
        == -9
    )
    assert gradwalk.compare(tmp_path / "run.gw", tmp_path / "run.gw").ok
