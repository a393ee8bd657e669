"""Decide what is due: which steps are traced, which are judged in full, and what a check may do.

The C++ observer sees every step, whatever the clock says. A *look* is a few steps in a row that are
also traced and judged in full. The command line imports this module, so it must not import torch.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

#: How many steps of each optimizer are traced for certain, and how many a look takes.
DEFAULT_STEPS = 3

#: In a loop without an optimizer, the first look takes this many passes.
_PASSES_OF_FIRST_LOOK = 32
#: In such a loop, each later look takes this many passes.
_PASSES_OF_LATER_LOOKS = 4
#: A look ends after this many passes without a step, whatever it waits for.
_MOST_PASSES = 1024
#: A look waits this many steps for an optimizer to step, and a trace for a rare graph to return.
_STEPS_TO_WAIT = 30
#: A look waits this many steps for an optimizer that has shown a change. No look lasts longer.
_MOST_STEPS = 256
#: A loop may keep bringing new kinds of change, or new lines. Past this many, they are forgotten.
_MOST_KINDS = 10_000


class Awaited(Protocol):
    """A weak handle on an optimizer, whose `get` returns None once the optimizer is gone."""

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
    changed: set[Awaited] = dataclasses.field(default_factory=set)  # those that showed a change

    def is_over(self) -> bool:
        """Return whether the look has lasted long enough, and waits for no living optimizer."""
        if self.passes >= _MOST_PASSES or self.steps >= _MOST_STEPS:
            return True
        awaited = self.changed if self.steps >= _STEPS_TO_WAIT else self.awaited
        if any(self.awaited.get(each) and each.get() is not None for each in awaited):
            return False
        return self.steps >= self.length or self.passes >= self.length_in_passes


class Clock:
    """Schedules the looks. A run begins with one, and each change starts another.

    The more often a kind of change has come, the longer the next look at that kind has to wait.
    With `steps`, that many steps of each optimizer are traced for certain; with None, all are.
    """

    def __init__(self, steps: int | None = DEFAULT_STEPS) -> None:
        self.is_judging = self.is_tracing = True
        self.traces_all = steps is None
        self._certain_steps = steps or DEFAULT_STEPS
        self._look = _Look(min(self._certain_steps, DEFAULT_STEPS), _PASSES_OF_FIRST_LOOK)
        self._passes = 0
        self._steps_to_trace = 0  # beyond the look
        # For each kind of change: the earliest pass for its next look, and its looks so far.
        self._not_before: dict[Hashable, tuple[int, int]] = {}
        self._occasions = collections.Counter[Hashable]()

    def is_due(self, occasion: Hashable) -> bool:
        """Count an occasion, and return whether to act on it. That happens ever more rarely."""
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
        before, self._look = self._look, _Look(DEFAULT_STEPS, _PASSES_OF_LATER_LOOKS)
        if self.is_judging:
            self._look.awaited, self._look.changed = before.awaited, before.changed
        self.is_judging = self.is_tracing = True
        return True

    def expect(self, optimizer: Awaited, has_changed: bool = False) -> None:
        """Make the look last until this optimizer has stepped, if the look has only just begun."""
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
        """Keep tracing for a while or, with False, stop waiting for the graph.

        A graph that was seen untraced may be a rare one, which the next few steps do not repeat.
        """
        self._steps_to_trace = _STEPS_TO_WAIT if is_awaited else min(self._steps_to_trace, 1)

    @property
    def awaits_graph(self) -> bool:
        """Whether tracing stays on for more steps, to catch a graph that was seen untraced."""
        return self._steps_to_trace > 1

    def after_pass(self) -> None:
        """Count a backward pass, which may end the look."""
        self._passes += 1
        self._look.passes += 1
        if self.is_tracing:
            self._update()

    def after_step(self, optimizer: Awaited | None, number: int) -> None:
        """Count an optimizer's step, which may end the look. `number` is the step's number."""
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
        """Work out `is_judging` and `is_tracing` from the counts."""
        self.is_judging = self.is_judging and not self._look.is_over()
        expects_step = self._look.steps > 0 and self._look.passes < _MOST_PASSES
        is_wanted = self._steps_to_trace > 0 and expects_step
        self.is_tracing = self.is_judging or self.traces_all or is_wanted
