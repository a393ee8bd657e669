"""Watch a training loop, and say whether it learns: `gradwalk.watch`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from gradwalk._debug.causes.findings import Ignore
from gradwalk._debug.checks import judgement
from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.compare import path as paths
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.subjects import check_model
from gradwalk._debug.log.log import Extras, Log
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.report import Report
from gradwalk._debug.session.finders import Finder, Given
from gradwalk._debug.session.live import Live, OnFinding, OnStep
from gradwalk._debug.session.session import Session

if TYPE_CHECKING:
    from typing_extensions import Self


class Watch:
    """Watches a training loop from `__enter__` to `__exit__`."""

    def __init__(
        self,
        finder: Finder,
        steps: int | None,
        ignore: object = (),
        record: str | None = None,
        on_step: OnStep | None = None,
        on_finding: OnFinding | None = None,
        **extras: bool,
    ) -> None:
        self._finder: Finder | None = finder
        self._steps, self._extras, self._ignore = steps, Extras(**extras), Ignore(ignore).patterns
        self._record, self._record_problem = record, ""
        self._on_step, self._on_finding = on_step, on_finding
        self._session: Session | None = None
        self._live: Live | None = None
        self._log, self._has_died = Log(), False
        self._steps_before = 0

    @property
    def report(self) -> Report:
        """The findings so far."""
        content = None
        if self._session:
            self._session.update_log()
            content = self._session.guard.even_if_idle(self._judge)
        return Report(content or self._judge())

    def resuming_after(self, step: int) -> Self:
        """Number the steps as if `step` had come before them, for a run that is resumed."""
        self._steps_before = step
        return self

    def _judge(self) -> Content:
        """Turn the log into a report, which also tells of a crash or of a record not written."""
        content = judgement.of_loop(self._log, self._ignore)
        if self._has_died and not any(group._detail.raises for group in content.groups):
            crash = judgement.of_crash(self._log)
            content = crash or content.lacking("The loop raised an error before its end.")
        if self._record_problem:
            content = content.lacking(
                f"{self._record} was not written, since {self._record_problem}."
            )
        return content.starting_after(self._steps_before)

    def _call_on_step(self, step: int, values: dict[str, float]) -> None:
        """Call the user's `on_step`, counting the steps before a resumed run too."""
        assert self._on_step is not None
        self._on_step(self._steps_before + step, values)

    def __enter__(self) -> Self:
        if self._finder is None:
            raise RuntimeError("A watch runs once. Call gradwalk.watch() again for another.")
        session = self._session = Session(self._finder, self._steps, self._extras)
        if self._record:
            # If this run fails to write its record, an old file must not be mistaken for it.
            Path(self._record).resolve().unlink(missing_ok=True)
            session.record(self._record, self._steps)
        session.begin()
        self._finder, self._log = None, session.log
        if self._on_step or self._on_finding:
            on_step = self._call_on_step if self._on_step else None
            self._live = Live(session, self._judge, on_step, self._on_finding)
            self._live.begin()
        return self

    def __exit__(
        self, kind: object = None, error: BaseException | None = None, traceback: object = None
    ) -> None:
        session, self._session = self._session, None
        live, self._live = self._live, None
        if session:
            # It is no crash if a generator is closed, or if the program exits with 0.
            is_exit = isinstance(error, SystemExit) and error.code in (None, 0)
            self._has_died = not (error is None or is_exit or isinstance(error, GeneratorExit))
            session.close(error if self._has_died else None)
            self._record_problem = session.record_problem
        if live:
            live.end(self._judge() if self._on_finding else None)


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int | None = DEFAULT_STEPS,
    ignore: str | Iterable[str] = (),
    all_cuts: bool = False,
    verify: bool = False,
    record: str | os.PathLike[str] | None = None,
    on_step: OnStep | None = None,
    on_finding: OnFinding | None = None,
) -> Watch:
    """Watch every step of the training loop inside a `with` block. The result is `.report`.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with gradwalk.watch(model, optimizer) as w:
    ...     for _ in range(5):
    ...         model(torch.ones(2)).backward()
    ...         optimizer.step()
    >>> w.report.ok
    True

    A parameter fails if it never gets a gradient, or if that is cut or not applied from some step
    on. The first `steps` steps are traced, and so are a few after anything changes. `steps=None`
    traces all, which gives the line of any NaN or error. Without `optimizer`, it finds the model's.

    `all_cuts=True` warns of every cut between a trained parameter and the loss. `verify=True`
    compares custom backwards and recomputations with their forward pass. `record` names a file for
    the first 10 steps, or `steps` if that is more, which `gradwalk.compare` reads.

    `on_step(step, values)` gets a flat dict of floats for each step: "loss", "gradient_norm", and
    "gradient_norm/NAME" for each module. `on_finding(group)` gets each group or warning once, as
    soon as it is established. What either raises reaches the loop.
    """
    check_model(model, may_be_built_later=True)
    remedy = "Pass an int of at least 1, or None for every step."
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int)):
        raise TypeError(f"steps is of type {type(steps).__name__}. {remedy}")
    if steps is not None and steps < 1:
        raise ValueError(f"steps is {steps}. {remedy}")
    for name, function in {"on_step": on_step, "on_finding": on_finding}.items():
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} is of type {type(function).__name__}. Pass a function, or None."
            )
    finder = Given(model, optimizers.listed(optimizer))
    path = None if record is None else paths.checked(record, "record")
    return Watch(finder, steps, ignore, path, on_step, on_finding, all_cuts=all_cuts, verify=verify)
