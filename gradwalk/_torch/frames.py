"""Which frames of a stack are the user's, a library's, torch's or gradwalk's."""

from __future__ import annotations

import os
import site
import sys
import tempfile
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

import torch
from torch import nn

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRADWALK = os.path.dirname(os.path.dirname(__file__)) + os.sep


def frame_owners() -> dict[CodeType | str, str]:
    """Whose code is whose, by code object or by the start of its file's name; first match wins."""
    packages = [*site.getsitepackages(), *(p for p in sys.path if str(p).endswith("-packages"))]
    generated = (
        os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_"
    )
    return {
        nn.Module._wrapped_call_impl.__code__: "module call",
        _GRADWALK: "gradwalk",
        os.path.join(_TORCH, "_dynamo", "convert_frame.py"): "compiler",
        _TORCH: "plumbing",
        **{os.path.join(folder, ""): "library" for folder in packages},
        os.path.dirname(os.__file__) + os.sep: "plumbing",
        **dict.fromkeys(("<frozen", "<eval_with_key", generated), "plumbing"),
    }


def user_frames(frames: Iterable[FrameType] | None = None) -> list[FrameType]:
    """Innermost first; by default, of the present stack."""
    if frames is None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    others = tuple(prefix for prefix in frame_owners() if isinstance(prefix, str))
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(others)]


def calling_line() -> tuple[str, int]:
    """The innermost file and line outside torch and gradwalk."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _GRADWALK)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
