"""Each way of installing works from outside the checkout, against the torch already there."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from gradwalk._walk.load import extension
from tests.support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]

QUERY = """
import torch, gradwalk, gradwalk._walk.load
x = torch.ones(1, requires_grad=True)
assert gradwalk.reachable(x.exp(), x)
for module in (gradwalk, *gradwalk._walk.load.extension()):
    print(module.__file__)
"""

USERS_TESTS = """
import sys, pytest

@pytest.mark.gradwalk(steps=1)
def test_no_torch():
    assert "gradwalk" in sys.modules and "torch" not in sys.modules

def test_cut():
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    model[1](model[0](torch.ones(2)).detach()).backward()
"""


def run(*command, cwd, check=True, **env):
    scripts = sysconfig.get_path("scripts")
    env = {**os.environ, "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", **env}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A committed copy of the project, with an sdist and the wheel made from it in dist/."""
    copy = tmp_path_factory.mktemp("project")
    for name in ("gradwalk", "csrc"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=copy)
    run(sys.executable, "-m", "build", cwd=copy)
    return copy


def install(requirement, target, *options):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    run(*pip, "--target", target, *options, requirement, cwd=target)


@pytest.mark.parametrize("form", ["folder", "wheel", "sdist", "git"])
def test_an_isolated_install_compiles_on_first_use(project, tmp_path, form):
    requirement = {
        "folder": project,
        "wheel": next(project.glob("dist/*-none-any.whl")),
        "sdist": next(project.glob("dist/*.tar.gz")),
        "git": f"git+file://{project}",
    }[form]
    cached = [binary.__file__ for binary in extension()]
    install(requirement, tmp_path)
    # The key covers every source, so finding the checkout's binary shows that all were installed.
    package, *binaries = run(sys.executable, "-c", QUERY, cwd=tmp_path).stdout.splitlines()
    assert package.startswith(str(tmp_path)) and binaries == cached
    ours = {
        p.relative_to(ROOT) for p in (ROOT / "gradwalk").rglob("*") if "__pycache__" not in p.parts
    }
    assert not [path for path in ours if not (tmp_path / path).exists()]
    if form == "wheel":
        assert_pytest_finds_the_plugin(tmp_path)


def assert_pytest_finds_the_plugin(folder):
    (folder / "test_user.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-Werror", "--strict-markers", "test_user.py"]
    # Other plugins of this environment may import torch. This loads ours by its entry point's name.
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    unasked = run(*command, "-p", "gradwalk", "-k", "no_torch", cwd=folder, **alone)
    assert "1 passed" in unasked.stdout
    asked = run(*command, "--gradwalk", "-k", "cut", cwd=folder, check=False)
    assert asked.returncode == 1 and "detached   test_user.py:" in asked.stdout, asked.stdout


def test_without_isolation_it_compiles_ahead_and_notices_another_torch(
    project, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRADWALK_CXXFLAGS", "-O0")  # quicker, and this binary answers one query
    install(next(project.glob("dist/*.tar.gz")), tmp_path, "--no-build-isolation")
    no_compiler = {"CXX": "no-such-compiler", "GRADWALK_CACHE_DIR": str(tmp_path / "cache")}
    result = run(sys.executable, "-c", QUERY, cwd=tmp_path, **no_compiler)
    assert [file.startswith(str(tmp_path)) for file in result.stdout.splitlines()] == [True] * 3

    upgraded = "import torch; torch.__version__ = '9.0.0'" + QUERY
    result = run(sys.executable, "-c", upgraded, cwd=tmp_path, check=False, **no_compiler)
    assert "needs a C++ compiler" in result.stderr
