"""Warn of a step that applies again what an earlier one applied, for want of a zero_grad()."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

from gradwalk._debug.causes.findings import Draft
from gradwalk._debug.causes.rules import updates
from gradwalk._debug.checks.check import Check, Loop, Pass, Step, is_later_look
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Log, Sighting
from gradwalk._debug.log.weight import Bound, Weight, grad_of
from gradwalk._walk.load import C


@dataclasses.dataclass(frozen=True)
class Stale(Sighting):
    weights: frozenset[int]
    site: Site


class StaleGradients(Check):
    """A .grad is stale if, from one step to the next, nothing but backward passes has changed it.

    Version counters miss a write through .data, so they only tell which are worth a checksum.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._left: dict[Weight, tuple[int, int]] = {}  # the id and version of .grad after a step
        self._suspects: set[Weight] = set()
        self._sums: dict[Weight, int | None] = {}  # of those that only passes have changed since
        self._added_to: dict[Weight, int] = {}  # the id of .grad after the last of those passes

    def is_busy(self) -> bool:
        return bool(self._suspects or self._sums or self._added_to)

    def after_step(self, step: Step) -> Iterable[Sighting]:
        if is_later_look(step.number):
            grads = ((weight, grad_of(subject.held)) for weight, subject in step.bound.items())
            self._left |= {
                w: (id(g), g._version) for w, g in grads if g is not None and not g.is_inference()
            }
        suspects = (
            {w: s for w, s in step.bound.items() if w in self._suspects} if self._suspects else {}
        )
        if suspects:
            self._suspects -= suspects.keys()
            checks = self.loop.batch.check(grad_of(each.held) for each in suspects.values())
            self._checksum(suspects, functools.partial(self._begin, checks))
        return ()

    def before_pass(self, running: Pass) -> None:
        for weight in self._left.keys() & running.bound.keys() if self._left else ():
            grad, left = grad_of(running.bound[weight].held), self._left.pop(weight)
            if grad is not None and (id(grad), grad._version) == left:
                self._suspects.add(weight)
        # What the last step asked for comes before this in the batch.
        if followed := {w: running.bound[w] for w in self._added_to if w in running.bound}:
            self._checksum(followed, functools.partial(self._compare, running.is_tentative))

    def after_pass(self, running: Pass) -> Iterable[Sighting]:
        if followed := {w: running.bound[w] for w in self._sums if w in running.bound}:
            self._added_to |= {w: id(grad_of(each.held)) for w, each in followed.items()}
            self._checksum(followed, self._renew)
        return ()

    def before_step(self, step: Step) -> Iterator[Sighting]:
        own = {w: self._added_to.pop(w) for w in list(self._added_to) if w in step.bound}
        stale = [
            w
            for w, key in own.items()
            if self._sums.pop(w, None) is not None and key == id(grad_of(step.bound[w].held))
        ]
        if stale:
            site = Site.of_caller()
            yield Stale(frozenset(weight.number for weight in stale), site)

    def _checksum(self, bound: Bound, then: Callable[[dict[Weight, int | None]], None]) -> None:
        weights = list(bound)
        for weight in weights:
            self._added_to.setdefault(weight, 0)

        def receive(sums: C.Checksums) -> Iterable[Sighting]:
            then(dict(zip(weights, sums.results, strict=True)))
            return ()

        self.loop.batch.add(C.Checksums([grad_of(s.held) for s in bound.values()]), receive)

    def _begin(self, checks: C.ValueChecks, sums: dict[Weight, int | None]) -> None:
        self._sums |= {w: own for n, (w, own) in enumerate(sums.items()) if checks.is_nonzero(n)}

    def _compare(self, is_tentative: bool, sums: dict[Weight, int | None]) -> None:
        for weight, checksum in sums.items():
            if is_tentative or checksum != self._sums.get(weight):
                self._sums.pop(weight, None)

    def _renew(self, sums: dict[Weight, int | None]) -> None:
        self._sums |= {weight: own for weight, own in sums.items() if weight in self._sums}

    @staticmethod
    def judge(log: Log, draft: Draft) -> None:
        for stale, span in log.seen(Stale).items():
            if names := draft.summary(log.identities(stale.weights)):
                verdict = updates.stale(names, stale.site)
                draft.warnings.append(dataclasses.replace(verdict, step=span.first))
