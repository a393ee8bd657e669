"""How the two binaries are compiled, and which build of each fits this process.

setup.py loads this file by path, so it imports nothing from the package.
"""

import hashlib
import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parent.parent

#: Installed, the sources lie inside the package; in a checkout, beside it.
SOURCE_DIR = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

FLAGS = (
    "-O2",
    "-g0",
    "-DNDEBUG",  # without it, at::RecordFunction has another layout than libtorch's
    "-DAT_PER_OPERATOR_HEADERS",  # spares the compiler a declaration of every operator
    "-fvisibility=hidden",
    *shlex.split(os.environ.get("GRADWALK_CXXFLAGS", "")),
)


class Binary(NamedTuple):
    """One of the two compiled extensions."""

    module: str
    folder: Path  # with all the sources that it depends on
    title: str

    def sources(self) -> list[Path]:
        """Return the files that are given to the compiler."""
        return sorted((self.folder / "units").glob("*.cpp"))


WALKER = Binary("gradwalk._walk._walker", SOURCE_DIR / "core", "the walker")
TRACER = Binary("gradwalk._C", SOURCE_DIR, "the tracer")


def key_file(binary: Path) -> Path:
    """Return the path of the file that holds the key of a binary that setup.py compiled."""
    return binary.with_name(binary.name.partition(".")[0] + ".key")


def include_dirs() -> list[str]:
    """Return the folder of pybind11's headers, unless torch has its own copy, which must win."""
    import torch

    if (Path(torch.__file__).parent / "include" / "pybind11").is_dir():
        return []
    import pybind11

    return [pybind11.get_include()]


def key(source_dir: Path = SOURCE_DIR, flags: tuple[str, ...] = FLAGS) -> str:
    """Return a name that covers all that a binary depends on: sources, flags, torch and Python.

    A binary that was made for another torch would load, and then misread nodes.
    """
    import torch

    digest = hashlib.sha256()
    for path in sorted(source_dir.rglob("*")):
        if path.suffix in (".h", ".cpp"):
            digest.update(path.relative_to(source_dir).as_posix().encode() + path.read_bytes())
    build = (torch.version.git_version, torch.version.cuda, torch.compiled_with_cxx11_abi())
    python = (sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_platform())
    digest.update(repr((build, python, flags)).encode())
    return f"torch{torch.__version__}-{sys.implementation.cache_tag}-{digest.hexdigest()[:16]}"
