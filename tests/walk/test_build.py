"""The first-use build. Its logic is tested on a one-line extension, which compiles in a second."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
import torch

from gradwalk._walk import build, recipe
from tests.support import ROOT, python, run_code

pytestmark = pytest.mark.slow

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&definition); }
"""
LOAD = """
import sys
from gradwalk._walk import build
print(build.load("tiny", "key", sys.argv[1:], []).__file__)
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWALK_CACHE_DIR", str(tmp_path / "my cache"))
    (tmp_path / "tiny.cpp").write_text(SOURCE)
    return tmp_path / "tiny.cpp"


def start(source, **env):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD, source],
        cwd=ROOT,
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_importing_compiles_nothing(tmp_path):
    code = "import sys, gradwalk; assert 'torch' not in sys.modules; gradwalk.reachable"
    assert run_code(code, env={"GRADWALK_CACHE_DIR": str(tmp_path)}, fresh=True).stderr == ""
    assert not list(tmp_path.iterdir())


def test_eight_processes_at_once_compile_once_and_say_so_in_one_line(source):
    results = [process.communicate(timeout=300) for process in [start(source) for _ in range(8)]]
    assert {out for out, _ in results} == {f"{source.parent}/my cache/key/tiny.so\n"}
    [line] = "".join(err for _, err in results).splitlines()
    assert line.startswith("gradwalk: compiling")


def test_a_terminal_shows_a_clock(source):
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-c", LOAD, source], b""
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TERM": "xterm"}, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how Linux ends a terminal's output
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert b"compiling tiny" in shown and b"0:00:00" in shown and b"0:00:01" in shown


@pytest.mark.install
def test_a_first_query_builds_only_the_walker_and_a_first_run_the_rest(tmp_path):
    env = {"GRADWALK_CACHE_DIR": str(tmp_path), "GRADWALK_CXXFLAGS": "-O0"}
    query = "import torch, gradwalk; x = torch.ones(1); gradwalk.reachable(x, x)"
    run_code(query, env=env, fresh=True)
    assert [binary.name for binary in tmp_path.glob("*/*.so")] == ["_walker.so"]
    said = python(
        "-m", "gradwalk", "run", ROOT / "tests/hosts/programs/plain.py", env=env, fresh=True
    )
    assert "compiling the tracer" in said.stderr and "Watched 5 optimizer steps" in said.stderr


def test_a_build_killed_halfway_blocks_no_later_one(source, tmp_path):
    compiler = tmp_path / "stuck-g++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *tiny.cpp*) touch {tmp_path}/started; sleep 300;; esac\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    process = start(source, CXX=str(compiler))
    while not (tmp_path / "started").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert python("-c", LOAD, source).stdout.endswith("tiny.so\n")
    assert not list(tmp_path.glob("my cache/key/build-*"))


def test_without_a_home_or_an_activated_environment(source, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for tool in ("c++", "as", "ld", "which"):  # no ninja
        (tools / tool).symlink_to(build.shutil.which(tool))
    pytest.importorskip("ninja")
    env = {"GRADWALK_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": str(source)}
    result = python(
        "-c", LOAD, source, env={**env, "TMPDIR": str(tmp_path), "PATH": str(tools)}, fresh=True
    )
    assert result.stdout.startswith(f"{tmp_path}/gradwalk-{os.getuid()}/")


def test_the_build_of_another_node_is_left_alone(source, tmp_path):
    """Its lock may hold for that node only, so it may be running."""
    theirs = tmp_path / "my cache" / "key" / "build-another-node+1234"
    theirs.mkdir(parents=True)
    build.load("tiny", "key", [source], [])
    assert theirs.exists()


def test_a_damaged_binary_is_rebuilt(source, tmp_path):
    (tmp_path / "my cache/key").mkdir(parents=True)
    (tmp_path / "my cache/key/tiny.so").write_text("not a binary")
    assert build.load("tiny", "key", [source], []).__name__ == "tiny"


def test_a_failed_build_gives_the_error_and_the_log(source):
    source.write_text("#error no good")
    with pytest.raises(build.BuildError, match=r"no good.*build\.log"):
        build.load("tiny", "key", [source], [])


def test_an_unusable_cache_folder_is_named(source, monkeypatch):
    monkeypatch.setenv("GRADWALK_CACHE_DIR", str(source / "cache"))
    with pytest.raises(build.BuildError, match=r"tiny\.cpp/cache.*Set GRADWALK_CACHE_DIR"):
        build.load("tiny", "key", [source], [])


def test_without_a_compiler_the_error_says_what_to_install(source):
    result = python("-m", "gradwalk", "build", env={"CXX": "no-such-compiler"}, check=False)
    assert result.returncode == 2
    assert "apt install g++" in result.stderr and "Traceback" not in result.stderr


def test_the_key_follows_torch_and_the_sources(source, monkeypatch):
    keys = [recipe.key(source.parent)]
    source.write_text(SOURCE + "\n")
    keys.append(recipe.key(source.parent))
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    keys.append(recipe.key(source.parent))
    other_abi = not torch.compiled_with_cxx11_abi()
    monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: other_abi)
    keys.append(recipe.key(source.parent))
    assert len(set(keys)) == 4
