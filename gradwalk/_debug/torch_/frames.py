"""Tell which frames of a stack are the user's, a library's, torch's or gradwalk's."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import site
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import typing_extensions
from torch import nn

import gradwalk
from gradwalk._walk.compiler import never_compile
from gradwalk._walk.load import C
from gradwalk._walk.temporary import temporary_folder

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRADWALK = gradwalk.__path__[0] + os.sep
_DECORATORS = os.path.join(_TORCH, "utils", "_contextlib.py")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

#: Parts of the names of the files that copy, shard or broadcast weights.
FRAMEWORKS = (
    "/torch/nn/parallel/distributed.py",
    "/torch/distributed/fsdp/",
    "/torch/distributed/pipelining/_backward.py",
    "/torch/distributed/utils.py",
    "/deepspeed/runtime/",
    "/megatron/core/distributed/",
    "/megatron/core/optimizer/",
)

# The templates for `frame_at`. Each is one line, so that all of it can be moved to another.
_CALL = (lambda call: call()).__code__
_DECORATOR = (lambda _decorated: _decorated()).__code__


def owners(boundary: CodeType) -> Mapping[CodeType | str, C.Owner]:
    """Return who owns which code, by code object or by the start of a file's name.

    The first match wins. A trace searches no further up a stack than a frame of `boundary`.
    """
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{temporary_folder()}/torchinductor_"
    return {
        boundary: C.Owner.BOUNDARY,
        nn.Module._wrapped_call_impl.__code__: C.Owner.MODULE_CALL,
        _GRADWALK: C.Owner.GRADWALK,
        os.path.join(_TORCH, "_dynamo", "convert_frame.py"): C.Owner.COMPILER,
        _TORCH: C.Owner.PLUMBING,
        typing_extensions.__file__: C.Owner.PLUMBING,  # wraps torch's deprecated functions
        **dict.fromkeys(_library_folders(), C.Owner.LIBRARY),
        **dict.fromkeys(
            (_STANDARD_LIBRARY, "<frozen", "<eval_with_key", generated), C.Owner.PLUMBING
        ),
    }


def _library_folders() -> tuple[str, ...]:
    """Return the folders of installed packages, each with a trailing separator."""
    folders = [*site.getsitepackages(), *(p for p in sys.path if str(p).endswith("-packages"))]
    return tuple(os.path.join(folder, "") for folder in folders)


def package_of(file: str) -> str:
    """Return the name of the installed package that a library's file is part of."""
    folder = max((each for each in _library_folders() if file.startswith(each)), default="")
    return file.removeprefix(folder).partition(os.sep)[0].removesuffix(".py")


@functools.lru_cache(maxsize=4096)
def frame_at(
    file: str, line: int, name: str, template: CodeType = _CALL
) -> Callable[[Callable[[], Any]], Any]:
    """Return a function that calls its argument, from a frame that seems to be at this place."""
    code = template.replace(co_filename=file, co_firstlineno=line, co_name=name.split(".")[-1])
    if sys.version_info >= (3, 11):
        # The columns are the template's and would mislead. 0xE8 says: same line, no columns.
        code = code.replace(co_qualname=name, co_linetable=b"\xe8\x00" * (len(code.co_code) // 2))
    never_compile(code)
    return FunctionType(code, globals())


def is_torchs_decorator(code: CodeType) -> bool:
    """Return whether this is the wrapper that `@torch.no_grad()` and its like make.

    The wrapper's name depends on the release of torch, so it is not used.
    """
    return code.co_filename == _DECORATORS and "func" in code.co_freevars


def call_from_decorator(frame: FrameType, call: Callable[[], None]) -> None:
    """Run `call`. If `frame` is one of torch's decorators, make it seem to run on the `@` line.

    The decorated function has not begun at that time, so no real frame tells which it is.
    """
    function = variables(frame).get("func") if is_torchs_decorator(frame.f_code) else None
    code = getattr(function and inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType):
        return call()
    name = getattr(code, "co_qualname", code.co_name)
    frame_at(code.co_filename, code.co_firstlineno, name, _DECORATOR)(call)


def is_at_decorator(code: CodeType) -> bool:
    """Return whether this is the code of a frame that `call_from_decorator` made up."""
    return code.co_varnames == _DECORATOR.co_varnames


def stack() -> list[FrameType]:
    """Return the frames above the caller's, innermost first.

    The caller's own frame is left out. If the caller kept the list in a variable, that would make a
    reference cycle, which would keep all the frames alive.
    """
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def users_first(frames: Iterable[FrameType]) -> tuple[list[FrameType], list[FrameType]]:
    """Return two lists: the user's frames, and those of libraries other than torch."""
    library_folders = _library_folders()
    users: list[FrameType] = []
    libraries: list[FrameType] = []
    for frame in frames:
        file = frame.f_code.co_filename
        if file.startswith((_TORCH, _GRADWALK, "<frozen")):
            continue
        if file.startswith(library_folders):
            libraries.append(frame)
        elif not file.startswith(_STANDARD_LIBRARY):
            users.append(frame)
    return users, libraries


def files_of_program() -> list[str]:
    """Return the source files of the modules that are loaded, other than installed ones."""
    others = (*_library_folders(), _STANDARD_LIBRARY, _GRADWALK, _TORCH)
    files = (C.attributes_of(module).get("__file__") for module in list(sys.modules.values()))
    sources = (file for file in files if isinstance(file, str) and file.endswith(".py"))
    return [file for file in sources if not file.startswith(others)]


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a function's own variables, without leaving a copy of them in its frame."""
    return C.frame_variables(frame)


def calling_line() -> tuple[str, int]:
    """Return the innermost file and line outside torch and gradwalk."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _GRADWALK)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def is_called_by_user(through: tuple[str, ...]) -> bool:
    """Return whether only gradwalk and the modules `through` lie between here and user code."""
    for frame in stack():
        name = frame.f_globals.get("__name__")
        if not (frame.f_code.co_filename.startswith(_GRADWALK) or str(name).startswith(through)):
            return bool(users_first([frame])[0])
    return False


def is_called_by_gradwalk() -> bool:
    """Return whether the running hook fired because gradwalk itself called torch.

    That happens with `verify=True`, for example.
    """
    files = (frame.f_code.co_filename for frame in stack())
    above_hook = itertools.dropwhile(lambda file: file.startswith(_GRADWALK), files)
    return next((f for f in above_hook if not f.startswith(_TORCH)), "").startswith(_GRADWALK)


def is_called_by_scaler() -> bool:
    """Return whether a GradScaler called the optimizer whose step hook is running."""
    return any(frame.f_globals.get("__name__") == "torch.amp.grad_scaler" for frame in stack())
