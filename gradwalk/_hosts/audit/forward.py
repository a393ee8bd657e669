"""One audited forward pass of `gradwalk audit`, on the meta device or on real tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from gradwalk._audit import audit
from gradwalk._peak import Passes, Profile
from gradwalk._report.report import Report
from gradwalk._torch.meta_autocast import Autocast
from gradwalk._torch.meta_values import MetaValues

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
    report: Report
    model: nn.Module
    outputs: Any
    values: MetaValues | None
    profile: Profile | None = None
    rows: int | None = None
    at_batch: Callable[[int], Measured] | None = None
    #: The same job with a further option, by the flags that ask for it.
    variants: Callable[[], Mapping[str, Callable[[], Measured]]] = dict


class ForwardFailed(Exception):
    """The model raised `error`. A fault of gradwalk's own is never one of these."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


def keeping(values: MetaValues | None) -> contextlib.AbstractContextManager[Any]:
    return values or contextlib.nullcontext()


def needs_values(error: BaseException, values: MetaValues | None) -> bool:
    return values is not None and any(words in str(error) for words in _NEEDS_VALUES)


def audit_pass(
    model: nn.Module, compute: Callable[[], object], values: MetaValues | None, request: Request
) -> Audited:
    outputs = []
    predicts = request.memory and any(parameter.is_meta for parameter in model.parameters())

    def forward() -> object:
        try:
            # Passes, which counts the memory, sees to both of these itself.
            with contextlib.nullcontext() if predicts else _running(values, request.autocast):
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
        passes = Passes(model, forward, values, request.autocast) if predicts else None
        try:
            report = audit(model, passes or forward, ignore=request.ignore, memory=request.memory)
        except ForwardFailed as failure:
            if not (values and values.revise(failure.error)):
                raise
        else:
            return Audited(report, model, outputs[0], values, passes.profile if passes else None)


@contextlib.contextmanager
def _running(values: MetaValues | None, autocast: torch.dtype | None) -> Iterator[None]:
    with Autocast(autocast).forward() if autocast else contextlib.nullcontext(), keeping(values):
        yield


def noting(audited: Audited, *notes: str) -> Audited:
    """With these notes, and one on any guesses."""
    if audited.values and audited.values.guesses:
        guesses = list(audited.values.guesses)[:4]
        places = ", ".join(f"{os.path.basename(file)}:{line}" for file, line in guesses)
        notes += (
            f"Values that depend on the weights were guessed, at {places}. With real ones, other "
            "branches may run; --weights settles it.",
        )
    return audited._replace(report=Report(audited.report._content.noting(*notes)))
