"""Which frames of a stack are the user's, a library's, torch's or gradwalk's."""

from __future__ import annotations

import os
import site
import sys
import tempfile
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradwalk._extension.load import C

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRADWALK = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def owners(boundary: CodeType) -> Mapping[CodeType | str, C.Owner]:
    """Whose code is whose, by code object or by the start of its file's name; first match wins.

    A trace looks no further up a stack than a frame of `boundary`.
    """
    generated = (
        os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_"
    )
    return {
        boundary: C.Owner.BOUNDARY,
        nn.Module._wrapped_call_impl.__code__: C.Owner.MODULE_CALL,
        _GRADWALK: C.Owner.GRADWALK,
        os.path.join(_TORCH, "_dynamo", "convert_frame.py"): C.Owner.COMPILER,
        _TORCH: C.Owner.PLUMBING,
        **dict.fromkeys(_library_folders(), C.Owner.LIBRARY),
        **dict.fromkeys(
            (_STANDARD_LIBRARY, "<frozen", "<eval_with_key", generated), C.Owner.PLUMBING
        ),
    }


def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), *(p for p in sys.path if str(p).endswith("-packages"))]
    return tuple(os.path.join(folder, "") for folder in folders)


def stack() -> list[FrameType]:
    """The frames above the caller's, innermost first.

    Its own is left out: in one of its variables, that would be a cycle that keeps them all alive.
    """
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def users_first(frames: Iterable[FrameType]) -> tuple[list[FrameType], list[FrameType]]:
    """The user's frames, and those of libraries other than torch."""
    libraries, found = _library_folders(), (list[FrameType](), list[FrameType]())
    for frame in frames:
        file = frame.f_code.co_filename
        if file.startswith((_TORCH, _GRADWALK, "<frozen")):
            continue
        if file.startswith(libraries):
            found[1].append(frame)
        elif not file.startswith(_STANDARD_LIBRARY):
            found[0].append(frame)
    return found


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's own variables, read without leaving a copy of them in its frame."""
    return C.frame_variables(frame)


def calling_line() -> tuple[str, int]:
    """The innermost file and line outside torch and gradwalk."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _GRADWALK)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
