"""Keep torch.compile out of gradwalk's code, without the seconds that importing it takes."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

__unittest = True  # unittest leaves this module's frames out of tracebacks

_FRAMES: Any = torch._C._dynamo.eval_frame
_FOLDERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), *parts, "")
    for parts in (("_dynamo",), ("_inductor",), ("_functorch", "_aot_autograd"))
)


def never_compile(*codes: CodeType) -> None:
    for code in codes:
        if hasattr(_FRAMES, "skip_code"):  # which, unlike its successor, skips only the one frame
            _FRAMES.skip_code(code)
            never_compile(*(inner for inner in code.co_consts if isinstance(inner, CodeType)))
        else:
            skip = _FRAMES._FrameAction.SKIP
            _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(skip, skip))


def uncompiled(function: F) -> F:
    """As torch.compiler.disable: a compiled caller breaks its graph here, and this runs as is."""
    set_compiler = _FRAMES.set_eval_frame

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    vars(wrapper)["_torchdynamo_disable"] = True
    never_compile(wrapper.__code__)
    return cast(F, functools.update_wrapper(wrapper, function))


def without_backend() -> contextlib.AbstractContextManager[None]:
    """Let Dynamo capture compiled code, but run its graphs as they are.

    The caller must be `uncompiled`.
    """
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance = torch.compiler.set_stance(force_backend="eager")
    return cast(contextlib.AbstractContextManager[None], stance)


def is_compilers_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_FOLDERS)


def compiles_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
