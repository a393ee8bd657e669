"""Audit the model and the loss that a user's function returns."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch

from gradwalk._hf import functions
from gradwalk._hosts.audit.forward import (
    Audited,
    ForwardFailed,
    Measured,
    Request,
    audit_pass,
    keeping,
    needs_values,
    noting,
)
from gradwalk._peak import Passes
from gradwalk._report.errors import CannotRun, first_line
from gradwalk._torch import frames
from gradwalk._torch.meta_values import MetaValues


def audit_function(
    target: str, weights: bool, dtype: torch.dtype | None, request: Request
) -> Audited:
    request.say(f"Importing {target}")
    function = functions.load(target)
    flags = {"batch": request.rows, "tokens": request.tokens, "dtype": dtype}
    given = {name: value for name, value in flags.items() if value is not None}
    functions.check_arguments(target, function, given)
    values = None if weights else MetaValues()

    def device() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if weights else torch.device("meta")

    def built(**changes: int) -> tuple[torch.nn.Module, Callable[[], object]]:
        try:
            with keeping(values), device():
                result = function(**given | changes)
        except (Exception, SystemExit) as error:
            raise _failure(target, error, values) from error
        model, loss_function = functions.checked_result(target, result)

        def compute() -> object:
            with device():  # the function may make its batch only now
                return loss_function()

        return model, compute

    def at_batch(rows: int) -> Measured:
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
    rows = request.rows or getattr(
        inspect.signature(function).parameters.get("batch"), "default", 0
    )
    if isinstance(rows, int) and rows > 0:
        audited = audited._replace(rows=rows, at_batch=at_batch)
    return noting(
        audited,
        f"{type(model).__name__}, from {target}, "
        f"{'on the meta device' if is_meta else 'on real tensors'}, "
        f"in {'training' if model.training else 'evaluation'} mode.",
    )


def _failure(what: str, error: BaseException, values: MetaValues | None) -> CannotRun:
    lines = dict(reversed(list(traceback.walk_tb(error.__traceback__))))
    users, libraries = frames.users_first(lines)
    frame = next(iter(users + libraries), None)
    place = f" at {os.path.basename(frame.f_code.co_filename)}:{lines[frame]}" if frame else ""
    if needs_values(error, values):
        return CannotRun(f"{what} needs real tensors{place}; pass --weights. ({first_line(error)})")
    remedy = " If it works on real tensors, pass --weights." if values else ""
    return CannotRun(f"{what} raised{place}.{remedy} ({first_line(error)})")
