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

_EVAL_FRAME: Any = torch._C._dynamo.eval_frame
_COMPILER_FOLDERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), *parts, "")
    for parts in (("_dynamo",), ("_inductor",), ("_functorch", "_aot_autograd"))
)


def never_compile(*codes: CodeType) -> None:
    """Tell Dynamo to skip these code objects, and the functions that are defined inside them."""
    for code in codes:
        # Older versions of torch have skip_code. Unlike its successor, it skips only the one frame.
        if hasattr(_EVAL_FRAME, "skip_code"):
            _EVAL_FRAME.skip_code(code)
            never_compile(*(inner for inner in code.co_consts if isinstance(inner, CodeType)))
        else:
            skip = _EVAL_FRAME._FrameAction.SKIP
            _EVAL_FRAME.set_code_exec_strategy(code, _EVAL_FRAME._FrameExecStrategy(skip, skip))


def uncompiled(function: F) -> F:
    """Wrap a function as torch.compiler.disable does, but without importing the compiler.

    A compiled caller breaks its graph at the call, and the function runs eagerly.
    """
    set_compiler = _EVAL_FRAME.set_eval_frame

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
    """Return whether the code belongs to Dynamo, Inductor or AOTAutograd."""
    return code.co_filename.startswith(_COMPILER_FOLDERS)


def compiles_autograd() -> bool:
    """Return whether compiled autograd is enabled."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
