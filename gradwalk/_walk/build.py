"""Compile an extension into the cache, safely among other processes."""

import contextlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from gradwalk._walk import recipe
from gradwalk._walk.temporary import temporary_folder

# torch's builder runs in a child: it needs ninja on PATH, and imports the result where it lies.
_BUILD_SCRIPT = """
import json, sys
path, options = json.loads(sys.argv[1])
sys.path[:] = path
from torch.utils.cpp_extension import load
load(**options)
"""

#: On some shared file systems a lock holds for one node only, so each node clears only its own
#: abandoned builds.
_BUILD_FOLDER_PREFIX = f"build-{platform.node()}+"


class BuildError(RuntimeError):
    """The extension could not be compiled."""


def load(
    name: str, key: str, sources: Sequence[Path], flags: Sequence[str], title: str = ""
) -> ModuleType:
    """Import the cached binary for `key`, compiling it first if there is none that loads."""
    stem = name.rpartition(".")[2]
    file = Path(key, f"{stem}.so")
    for folder in _cache_dirs():
        with contextlib.suppress(ImportError):
            return import_binary(name, folder / file)

    binary = _writable_cache() / file
    with _lock(binary.parent):
        with contextlib.suppress(ImportError):  # another process built it while this one waited
            return import_binary(name, binary)
        path = _tool_path()
        with _announced(title or stem, binary.parent):
            _compile(stem, sources, flags, binary, path)
    return import_binary(name, binary)


def import_binary(name: str, path: Path) -> ModuleType:
    """Import the extension module at `path`, without adding it to `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cache_dirs() -> Iterator[Path]:
    """Yield the folders that may hold the cache, best first."""
    if chosen := os.environ.get("GRADWALK_CACHE_DIR"):
        yield Path(os.path.expanduser(chosen)).absolute()
        return
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            yield Path(base, "gradwalk")
    # Anyone can write to the temporary folder, and what lies in the cache gets run.
    fallback = Path(temporary_folder(), f"gradwalk-{os.getuid()}")
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700, exist_ok=True)
        status = fallback.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield fallback


def _writable_cache() -> Path:
    """Return the first cache folder that can be written to, or raise BuildError."""
    problems = []
    for folder in _cache_dirs():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder):
                return folder
        except OSError as error:
            problems.append(f"{folder} ({error.strerror})")
    raise BuildError(
        f"gradwalk cannot write its cache to {' or '.join(problems)}. "
        "Set GRADWALK_CACHE_DIR to a folder that you can write to."
    )


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Allow one build at a time in `folder`, and clear away builds that were abandoned.

    The system frees this lock when the process that has it dies, however it dies.
    """
    import fcntl

    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass  # a file system without locks: builds are private, so racing only wastes time
        else:
            for abandoned in folder.glob(f"{_BUILD_FOLDER_PREFIX}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _announced(title: str, folder: Path) -> contextlib.AbstractContextManager[object]:
    """Print that a build begins, and return a context that shows a timer on a terminal."""
    import torch
    from rich import progress
    from rich.console import Console

    news = f"gradwalk: compiling {title} for torch {torch.__version__}, once, into {folder}"
    print(news, file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    columns = progress.BarColumn(), progress.TimeElapsedColumn()
    clock = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    clock.add_task(title, total=None)
    return clock


def _compile(
    name: str, sources: Sequence[Path], flags: Sequence[str], binary: Path, path: str
) -> None:
    """Compile in a child process and a private folder, then move the result to `binary`.

    `path` is the child's PATH. On failure, write the output to build.log and raise BuildError.
    """
    import torch

    private = tempfile.mkdtemp(prefix=_BUILD_FOLDER_PREFIX, dir=binary.parent)
    options = {
        "name": name,
        "sources": [str(source) for source in sources],
        "extra_cflags": list(flags),
        "extra_include_paths": recipe.include_dirs(),
        "build_directory": private,
        "with_cuda": False,
    }
    # Under `gradwalk run` the child would be watched too, and wait for this very build.
    own = {key: value for key, value in os.environ.items() if not key.startswith("GRADWALK_RUN_")}
    try:
        child = subprocess.run(
            [sys.executable, "-c", _BUILD_SCRIPT, json.dumps([list(map(str, sys.path)), options])],
            env={**own, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if child.returncode:
            log = binary.with_name("build.log")
            log.write_text(child.stdout, encoding="utf-8")
            lines = child.stdout.splitlines()
            errors = [line for line in lines if "error:" in line]
            if errors:
                reason = errors[0]
            elif lines:
                reason = lines[-1]
            else:
                reason = "the build was killed"
            raise BuildError(
                f"gradwalk could not compile its extension for torch {torch.__version__}: "
                f"{reason.strip()[:300]} (the whole output is in {log})"
            )
        os.replace(Path(private, f"{name}.so"), binary)
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _tool_path() -> str:
    """Return a PATH with the build tools on it, even where the environment is not activated.

    Raise BuildError if the compiler, ninja or Python's headers are missing.
    """
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    with contextlib.suppress(ImportError):
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    path = os.pathsep.join(filter(None, folders))

    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler, path=path):
        raise BuildError(
            f"gradwalk needs a C++ compiler to build its extension, and {compiler!r} was not "
            "found. Install one (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
            "macOS: xcode-select --install; conda: conda install cxx-compiler), or set CXX."
        )
    if not shutil.which("ninja", path=path):
        raise BuildError("gradwalk needs ninja to build its extension: pip install ninja")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            "gradwalk needs Python's headers to build its extension. Install them "
            "(Debian, Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel)."
        )
    return path
