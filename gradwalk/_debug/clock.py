"""Decide what is due: which steps are traced, which are judged in full, and what a check may do.

Every step is observed natively, whatever this says. The command line reads this without torch.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

#: How many steps of each optimizer are traced for certain, and how many a look takes.
DEFAULT_STEPS = 3

#: In a loop without an optimizer, the first look takes this many passes, and later ones that many.
_FIRST_PASSES, _LATER_PASSES = 32, 4
#: A look ends after this many passes without a step, whatever it waits for.
_MOST_PASSES = 1024
#: It waits this many steps for an optimizer, and that many for one that has shown a change.
_PATIENCE, _MOST_STEPS = 30, 256
#: A loop may bring ever new kinds of change, or lines. Past this many, they are forgotten.
_MOST_KINDS = 10_000


class Awaited(Protocol):
    """A handle on an optimizer, whose `get` gives None once that is gone."""

    @property
    def get(self) -> Callable[[], object]: ...


def is_milestone(count: int) -> bool:
    """Return whether this is 1, 2, 3, 4, 6, 8, 12, 16, 24 or so on: few enough to cost nothing."""
    return count > 0 and count // (count & -count) <= 3


@dataclasses.dataclass
class _Look:
    """A few steps in a row that are traced and judged in full."""

    length: int  # in steps of each optimizer
    length_in_passes: int  # for a loop that has none
    steps: int = 0
    passes: int = 0  # since the last step
    awaited: dict[Awaited, int] = dataclasses.field(default_factory=dict)  # with the steps left
    changed: set[Awaited] = dataclasses.field(default_factory=set)

    def is_over(self) -> bool:
        if self.passes >= _MOST_PASSES or self.steps >= _MOST_STEPS:
            return True
        awaited = self.changed if self.steps >= _PATIENCE else self.awaited
        if any(self.awaited.get(each) and each.get() is not None for each in awaited):
            return False
        return self.steps >= self.length or self.passes >= self.length_in_passes


class Clock:
    """A run begins with a look, and each change starts another.

    The more often a kind of change has come, the longer the next look at that kind has to wait.
    With `steps`, that many steps of each optimizer are traced for certain; with None, all are.
    """

    def __init__(self, steps: int | None = DEFAULT_STEPS) -> None:
        self.is_judging = self.is_tracing = True
        self.traces_all = steps is None
        self._certain_steps = steps or DEFAULT_STEPS
        self._look = _Look(min(self._certain_steps, DEFAULT_STEPS), _FIRST_PASSES)
        self._passes = 0
        self._steps_to_trace = 0  # beyond the look
        self._not_before: dict[Hashable, tuple[int, int]] = {}  # the pass, and the looks so far
        self._occasions = collections.Counter[Hashable]()

    def is_due(self, occasion: Hashable) -> bool:
        """Count an occasion, and return whether it is one of the ever rarer ones to act on."""
        if len(self._occasions) > _MOST_KINDS:
            self._occasions.clear()
        self._occasions[occasion] += 1
        return is_milestone(self._occasions[occasion])

    def notice(self, change: Hashable, is_urgent: bool = False) -> bool:
        """Start a look unless this kind of change has to wait. Return whether one is under way."""
        if self.is_judging and self._look.steps < self._look.length:
            return True
        not_before, looks = self._not_before.get(change, (0, 0))
        if not is_urgent:
            if self._passes < not_before:
                return False
            if len(self._not_before) > _MOST_KINDS:
                self._not_before.clear()
            self._not_before[change] = self._passes + 8 * (looks + 1) ** 3, looks + 1
        before, self._look = self._look, _Look(DEFAULT_STEPS, _LATER_PASSES)
        if self.is_judging:
            self._look.awaited, self._look.changed = before.awaited, before.changed
        self.is_judging = self.is_tracing = True
        return True

    def expect(self, optimizer: Awaited, has_changed: bool = False) -> None:
        """Make the look last until this optimizer has stepped, if that has only just begun."""
        look = self._look
        if self.is_judging and look.steps < look.length:
            if has_changed and not look.awaited.get(optimizer):
                look.awaited[optimizer] = DEFAULT_STEPS
                look.changed.add(optimizer)
            look.awaited.setdefault(optimizer, look.length - look.steps)

    def excuse(self, optimizer: Awaited) -> None:
        """Stop waiting for this optimizer, because another one now holds its parameters."""
        self._look.awaited[optimizer] = 0

    def await_graph(self, is_awaited: bool) -> None:
        """Keep tracing for a while, since a graph that was seen untraced may be a rare one."""
        self._steps_to_trace = _PATIENCE if is_awaited else min(self._steps_to_trace, 1)

    @property
    def awaits_graph(self) -> bool:
        return self._steps_to_trace > 1

    def after_pass(self) -> None:
        self._passes += 1
        self._look.passes += 1
        if self.is_tracing:
            self._update()

    def after_step(self, optimizer: Awaited | None, number: int) -> None:
        look = self._look
        if look.passes:  # several optimizers may step after one pass
            look.steps, look.passes = look.steps + 1, 0
            self._steps_to_trace = max(0, self._steps_to_trace - 1)
        if self._certain_steps > max(DEFAULT_STEPS, number):
            self._steps_to_trace, self.is_tracing = max(self._steps_to_trace, 1), True
        if optimizer is not None and look.awaited.get(optimizer):
            look.awaited[optimizer] -= 1
        if self.is_tracing:
            self._update()

    def _update(self) -> None:
        self.is_judging = self.is_judging and not self._look.is_over()
        expects_step = self._look.steps > 0 and self._look.passes < _MOST_PASSES
        is_wanted = self._steps_to_trace > 0 and expects_step
        self.is_tracing = self.is_judging or self.traces_all or is_wanted
