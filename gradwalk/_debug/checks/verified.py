"""On request, compare each custom backward and each recomputation with its forward pass."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import errors
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, Loop
from gradwalk._debug.evidence import derivatives
from gradwalk._debug.evidence.trace import Recording, Site
from gradwalk._debug.log.log import Log, LogEntry, UrgentEntry, Warned
from gradwalk._debug.torch_ import frames, patches


@dataclasses.dataclass(frozen=True)
class Unverified(LogEntry):
    """The backward of a custom Function could not be verified, for the reason in `why`."""

    function: str
    why: str


@dataclasses.dataclass(frozen=True)
class Recomputed(UrgentEntry):
    """The recomputation of a checkpoint gave other values than its forward pass did."""


class Verified(Check):
    """Runs the checks of `verify=True`."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._tried: set[type] = set()

    def begin(self, hooks: Hooks) -> None:
        if self.loop.log.extras.verify:
            hooks.listen(patches.before_functions, self._before_function)

    def _before_function(
        self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Iterator[LogEntry]:
        """Compare a custom Function's backward with its forward, at its first checkable call."""
        if function in self._tried or not is_checkable(function, (*arguments, *keywords.values())):
            return
        self._tried.add(function)
        name, site = function.__name__, Site.of_caller()
        if keywords:
            yield Unverified(name, derivatives.NOT_ALONE)
            return
        for position, result in derivatives.compare(function, arguments).items():
            if result.ignores_incoming:
                yield Warned(errors.ignores_incoming(name, position, site))
            elif result.is_wrong:
                yield Warned(errors.wrong_gradient(name, position, result.error, site))
            elif result.unverified:
                yield Unverified(name, result.unverified)

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Log the checkpoints whose recomputation differs in value, unless some already are."""
        evidence = running.evidence
        if self.loop.log.extras.verify and evidence.recorder and not self.loop.log.seen(Recomputed):
            recording = Recording(evidence.recorder, evidence.outputs)
            for first, second, in_value in recording.partings():
                # Other ops may give the same result, as when the first run has filled a cache.
                if in_value:
                    verdict = errors.recomputed(first, second, in_value).stripped()
                    yield Recomputed(dataclasses.replace(verdict, raises=False))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        """Report wrong recomputations as failures, and say which Functions were not verified."""
        draft.failures += (each.verdict for each in log.seen(Recomputed))
        for why in dict.fromkeys(each.why for each in log.seen(Unverified)):
            names = ", ".join(each.function for each in log.seen(Unverified) if each.why == why)
            draft.scope += f" The backward of {names} was not verified, since {why}."


def is_checkable(function: Any, arguments: Sequence[object]) -> bool:
    """Return whether the Function is the program's own, and this call will be differentiated."""
    codes = [
        getattr(inspect.unwrap(f), "__code__", None) for f in (function.forward, function.backward)
    ]
    if None in codes or function.__module__.startswith("torch.") or not torch.is_grad_enabled():
        return False
    is_frameworks = any(part in codes[0].co_filename for part in frames.FRAMEWORKS)  # type: ignore[union-attr]
    return not is_frameworks and any(map(derivatives.is_varied, arguments))
