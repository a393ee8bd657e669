"""Does this training loop learn?"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from gradwalk._debug.causes.findings import Ignore
from gradwalk._debug.checks import judgement
from gradwalk._debug.evidence import optimizers
from gradwalk._debug.evidence.subjects import check_model
from gradwalk._debug.log.log import Log
from gradwalk._debug.report.report import Report
from gradwalk._debug.session.defaults import DEFAULT_STEPS
from gradwalk._debug.session.finders import Finder, Given
from gradwalk._debug.session.schedule import Schedule
from gradwalk._debug.session.session import Session

if TYPE_CHECKING:
    from typing_extensions import Self


class Watch:
    """Watches a training loop from `__enter__` to `__exit__`."""

    def __init__(
        self, finder: Finder, steps: int | None, ignore: object = (), **extras: bool
    ) -> None:
        self._finder: Finder | None = finder
        self._schedule, self._ignore = Schedule(steps, **extras), Ignore(ignore).patterns
        self._session: Session | None = None
        self._log = Log()

    @property
    def report(self) -> Report:
        """The findings so far."""
        session = self._session
        content = session and session.guard(judgement.of_loop, self._log, self._ignore)
        return Report(content or judgement.of_loop(self._log, self._ignore))

    def __enter__(self) -> Self:
        if self._finder is None:
            raise RuntimeError("A watch runs once. Call gradwalk.watch() again for another.")
        self._session = Session(self._finder, self._schedule)
        self._session.begin()
        self._finder, self._log = None, self._session.log
        return self

    def __exit__(
        self, kind: object = None, error: BaseException | None = None, traceback: object = None
    ) -> None:
        session, self._session = self._session, None
        if session:
            session.close(error)


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int | None = DEFAULT_STEPS,
    ignore: str | Iterable[str] = (),
    all_cuts: bool = False,
    verify: bool = False,
) -> Watch:
    """Audit each optimizer's first `steps` steps inside a `with` block. The result is `.report`.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with gradwalk.watch(model, optimizer) as w:
    ...     for _ in range(5):
    ...         model(torch.ones(2)).backward()
    ...         optimizer.step()
    >>> w.report.ok
    True

    A parameter fails if it gets a gradient in none of those steps; one that gets it in only some
    has a note. After them all tracing is off. `steps=None` watches every step, and also finds a
    parameter that stops learning later. Without `optimizer`, it finds the model's own.

    `all_cuts=True` warns of every cut between a trained parameter and the loss. `verify=True`
    compares custom backwards and recomputations with their forward pass.
    """
    check_model(model)
    remedy = "Pass an int of at least 1, or None for every step."
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int)):
        raise TypeError(f"steps is of type {type(steps).__name__}. {remedy}")
    if steps is not None and steps < 1:
        raise ValueError(f"steps is {steps}. {remedy}")
    return Watch(
        Given(model, optimizers.listed(optimizer)), steps, ignore, all_cuts=all_cuts, verify=verify
    )
