"""On request, compare each custom backward and each recomputation with its forward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from gradwalk._causes.findings import Draft
from gradwalk._causes.rules import errors
from gradwalk._checks.check import Check, Loop, Pass
from gradwalk._evidence import differences
from gradwalk._evidence.trace import Recording, Site
from gradwalk._log.log import Log
from gradwalk._log.records import Alarm, Sighting


@dataclasses.dataclass(frozen=True)
class WrongGradient(Alarm):
    pass


@dataclasses.dataclass(frozen=True)
class Unverified(Sighting):
    function: str


@dataclasses.dataclass(frozen=True)
class Recomputed(Alarm):
    pass


class Verified(Check):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._tried: set[type] = set()

    def before_function(self, function: Any, arguments: tuple[Any, ...]) -> Iterator[Sighting]:
        if function in self._tried or not differences.is_checkable(function, arguments):
            return
        self._tried.add(function)
        try:
            found = differences.wrong_gradients(function, arguments)
        except differences.CannotCompare:
            yield Unverified(function.__name__)
            return
        site = Site.of_caller()
        for argument, error in list(found.items())[:1]:
            yield WrongGradient(errors.wrong_gradient(function.__name__, argument, error, site))

    def after_pass(self, running: Pass) -> Iterator[Sighting]:
        evidence = running.evidence
        if self.loop.log.extras.verify and evidence.recorder and not self.loop.log.seen(Recomputed):
            for first, second, in_value in Recording(
                evidence.recorder, evidence.outputs
            ).partings():
                # Other ops may give the same result, as when the first run has filled a cache.
                if in_value:
                    verdict = errors.recomputed(first, second, in_value).stripped()
                    yield Recomputed(dataclasses.replace(verdict, raises=False))

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        draft.warnings += (each.verdict for each in log.seen(WrongGradient))
        draft.failures += (each.verdict for each in log.seen(Recomputed))
        if names := ", ".join(each.function for each in log.seen(Unverified)):
            draft.scope += (
                f" The backward of {names} was not verified, since it cannot be run on copies of "
                "its arguments alone, in float64."
            )
