"""Find and call the function with which a user builds a model and its loss."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gradwalk._report.errors import CannotRun, first_line


def is_function(model: str) -> bool:
    """No name on the Hub has a colon, but a path may."""
    return model.endswith(".py") or (":" in model and not os.path.exists(model))


def load(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not source or not re.fullmatch(r"\w+(\.\w+)*", name):
        raise CannotRun(
            f"{target} names no function. Pass FILE.py:FUNCTION or MODULE:FUNCTION, where the "
            "function returns (model, loss_function)."
        )
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not os.path.isfile(source):
        raise CannotRun(f"there is no file {source}. Check the part of {target} before the colon.")
    # The same imports must work as under `python FILE.py` or `python -m MODULE`.
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd())
    try:
        found: Any = _from_file(Path(source)) if is_file else importlib.import_module(source)
    except SystemExit as error:
        raise CannotRun(
            f'{source} exits when it is imported. Put its script under if __name__ == "__main__".'
        ) from error
    except Exception as error:
        raise CannotRun(f"{source} could not be imported. ({first_line(error)})") from error
    own = [
        key
        for key, value in vars(found).items()
        if inspect.isfunction(value) and value.__module__ == found.__name__
    ]
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    if not callable(found) or isinstance(found, nn.Module):
        raise CannotRun(f"{source} has no function {name}. It has {', '.join(own[:20]) or 'none'}.")
    return found  # type: ignore[no-any-return]


def _from_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_audited"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if spec is None or spec.loader is None:
        raise ImportError("its name does not end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look there
    spec.loader.exec_module(module)
    return module


def check_arguments(target: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """`given` holds the flags that go to the function, under their own names."""
    signature = inspect.signature(function)
    for name, value in given.items():
        try:
            signature.bind_partial(**{name: value})
        except TypeError:
            raise CannotRun(
                f"{target} has no argument `{name}` to take --{name}. Add one, or leave it out."
            ) from None
    try:
        signature.bind(**given)
    except TypeError as error:
        raise CannotRun(f"{target} cannot be called: {error}. Give it a default.") from None


def checked_result(target: str, result: Any) -> tuple[nn.Module, Callable[[], object]]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and isinstance(result[0], nn.Module) and _takes_nothing(result[1]):
        return result[0], result[1]
    kinds = ", ".join(type(member).__name__ for member in (result if is_pair else [result]))
    raise CannotRun(
        f"{target} returned ({kinds}). Return the model and a function of no arguments that "
        "computes the loss, as in: return model, lambda: model(batch).sum()"
    )


def _takes_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return not isinstance(function, nn.Module)
