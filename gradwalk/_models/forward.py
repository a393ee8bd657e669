"""Audit one forward pass for `gradwalk audit`, and load the user's function that provides it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from gradwalk._debug.audit import audit
from gradwalk._debug.report.names import CannotRun, first_line
from gradwalk._debug.report.report import Report
from gradwalk._debug.torch_ import frames
from gradwalk._models.cuda_kernels import Autocast
from gradwalk._models.meta_values import MetaValues
from gradwalk._models.peak import Passes, Profile

_NEEDS_VALUES = (
    "meta tensor",
    "meta device",
    "device meta",
    "Meta",
    "data-dependent",
    "data-independent",
    "on meta",
)


class Request(NamedTuple):
    """What the user asked for, whichever way the model is given."""

    ignore: tuple[str, ...] = ()
    memory: bool = False
    rows: int | None = None
    tokens: int | None = None
    say: Callable[[str], None] = lambda words: None
    autocast: torch.dtype | None = None


Measured = tuple[nn.Module, Profile]


class Audited(NamedTuple):
    """The result of an audit, with what a plan of the memory needs to measure the model again."""

    report: Report
    model: nn.Module
    outputs: Any
    values: MetaValues | None
    profile: Profile | None = None
    rows: int | None = None
    at_batch: Callable[[int], Measured] | None = None
    #: This returns functions that measure the same job with a further option, by its flags.
    variants: Callable[[], Mapping[str, Callable[[], Measured]]] = dict


class ForwardFailed(Exception):
    """The model raised `error`. A fault of gradwalk's own is never one of these."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


def keeping(values: MetaValues | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `values` tracks meta tensors. For None, it does nothing."""
    return values or contextlib.nullcontext()


def needs_values(error: BaseException, values: MetaValues | None) -> bool:
    """Return whether the error seems to come from running on meta tensors, which have no data."""
    return values is not None and any(words in str(error) for words in _NEEDS_VALUES)


def audit_pass(
    model: nn.Module, compute: Callable[[], object], values: MetaValues | None, request: Request
) -> Audited:
    """Audit the forward pass that `compute` runs, or raise ForwardFailed if it raises.

    If a guessed value has made one of the model's checks raise, try again with the other guess.
    """
    outputs = []
    predicts_memory = request.memory and any(parameter.is_meta for parameter in model.parameters())

    def forward() -> object:
        try:
            # Passes, which counts the memory, applies the autocast and tracks the values itself.
            with (
                contextlib.nullcontext() if predicts_memory else _running(values, request.autocast)
            ):
                outputs.append(compute())
        except Exception as error:
            raise ForwardFailed(error) from error
        request.say("Looking for the causes")
        return outputs[0]

    while True:
        request.say("Running the forward pass")
        if values:
            values.forget(model.parameters())
            values.guesses.clear()
        passes = Passes(model, forward, values, request.autocast) if predicts_memory else None
        try:
            report = audit(model, passes or forward, ignore=request.ignore, memory=request.memory)
        except ForwardFailed as failure:
            if not (values and values.revise(failure.error)):
                raise
        else:
            profile = passes.profile if passes else None
            return Audited(report, model, outputs[0], values, profile)


@contextlib.contextmanager
def _running(values: MetaValues | None, autocast: torch.dtype | None) -> Iterator[None]:
    """Apply the autocast and track the values of meta tensors inside the block, if asked to."""
    casting = Autocast(autocast).forward() if autocast else contextlib.nullcontext()
    with casting, keeping(values):
        yield


def noting(audited: Audited, *notes: str) -> Audited:
    """Return the audit with these notes added, and one more if any values were guessed."""
    if audited.values and audited.values.guesses:
        guesses = list(audited.values.guesses)[:4]
        places = ", ".join(f"{os.path.basename(file)}:{line}" for file, line in guesses)
        notes += (
            f"Values that depend on the weights were guessed, at {places}. With real ones, other "
            "branches may run; --weights settles it.",
        )
    return audited._replace(report=Report(audited.report._content.noting(*notes)))


def is_function(model: str) -> bool:
    """Return whether the MODEL argument names Python code, and not a config or a Hub model.

    No name on the Hub has a colon, but a path may.
    """
    return model.endswith(".py") or (":" in model and not os.path.exists(model))


def load(target: str) -> Callable[..., Any]:
    """Import and return the function that FILE.py:FUNCTION or MODULE:FUNCTION names."""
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
    defined_functions = [
        key
        for key, value in vars(found).items()
        if inspect.isfunction(value) and value.__module__ == found.__name__
    ]
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    if not callable(found) or isinstance(found, nn.Module):
        available = ", ".join(defined_functions[:20]) or "none"
        raise CannotRun(f"{source} has no function {name}. It has {available}.")
    return found  # type: ignore[no-any-return]


def _from_file(path: Path) -> ModuleType:
    """Import a file as a module, under another name if its own is already taken."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_audited"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if spec is None or spec.loader is None:
        raise ImportError("its name does not end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look there
    spec.loader.exec_module(module)
    return module


def check_arguments(target: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """Raise CannotRun unless the function can be called with just these keyword arguments.

    `given` holds the flags that go to the function, under their own names.
    """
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
    """Check what the user's function returned, and return its model and loss function."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and isinstance(result[0], nn.Module) and _takes_nothing(result[1]):
        return result[0], result[1]
    members = result if is_pair else [result]
    kinds = ", ".join(type(member).__name__ for member in members)
    raise CannotRun(
        f"{target} returned ({kinds}). Return the model and a function of no arguments that "
        "computes the loss, as in: return model, lambda: model(batch).sum()"
    )


def _takes_nothing(function: Any) -> bool:
    """Return whether this can be called with no arguments, and is not a module."""
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return not isinstance(function, nn.Module)


def audit_function(
    target: str, weights: bool, dtype: torch.dtype | None, request: Request
) -> Audited:
    """Audit the model and the loss function that the user's function `target` returns.

    They are made on the meta device, unless `weights` is set.
    """
    request.say(f"Importing {target}")
    function = load(target)
    flags = {"batch": request.rows, "tokens": request.tokens, "dtype": dtype}
    given = {name: value for name, value in flags.items() if value is not None}
    check_arguments(target, function, given)
    values = None if weights else MetaValues()

    def device() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if weights else torch.device("meta")

    def built(**changes: int) -> tuple[torch.nn.Module, Callable[[], object]]:
        """Call the user's function, with `changes` overriding its arguments."""
        try:
            with keeping(values), device():
                result = function(**given | changes)
        except (Exception, SystemExit) as error:
            raise _failure(target, error, values) from error
        model, loss_function = checked_result(target, result)

        def compute() -> object:
            with device():  # the function may make its batch only now
                return loss_function()

        return model, compute

    def at_batch(rows: int) -> Measured:
        """Build the model again for a batch of `rows`, and measure its memory."""
        model, compute = built(batch=rows)
        if values:
            values.forget(model.parameters())
        return model, Passes(model, compute, values, request.autocast).run()

    request.say(f"Calling {target}")
    model, compute = built()
    try:
        audited = audit_pass(model, compute, values, request)
    except ForwardFailed as failure:
        raise _failure(f"the loss function of {target}", failure.error, values) from failure.error
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    rows = request.rows
    if not rows:
        batch_parameter = inspect.signature(function).parameters.get("batch")
        rows = getattr(batch_parameter, "default", 0)
    if isinstance(rows, int) and rows > 0:
        audited = audited._replace(rows=rows, at_batch=at_batch)
    where = "on the meta device" if is_meta else "on real tensors"
    mode = "training" if model.training else "evaluation"
    return noting(audited, f"{type(model).__name__}, from {target}, {where}, in {mode} mode.")


def _failure(what: str, error: BaseException, values: MetaValues | None) -> CannotRun:
    """Return a CannotRun that says where `what` raised, and whether --weights may help."""
    lines = dict(reversed(list(traceback.walk_tb(error.__traceback__))))
    users, libraries = frames.users_first(lines)
    frame = next(iter(users + libraries), None)
    place = f" at {os.path.basename(frame.f_code.co_filename)}:{lines[frame]}" if frame else ""
    if needs_values(error, values):
        return CannotRun(f"{what} needs real tensors{place}; pass --weights. ({first_line(error)})")
    remedy = " If it works on real tensors, pass --weights." if values else ""
    return CannotRun(f"{what} raised{place}.{remedy} ({first_line(error)})")
