"""What the clock makes due, with no model behind it."""

import pytest

from gradwalk._debug.clock import Clock, is_milestone


def traced_steps(clock, count, change_at=lambda step: None):
    traced = []
    for step in range(1, count + 1):
        if change := change_at(step):
            clock.notice(change)
        traced += [step] * clock.is_tracing
        clock.after_pass()
        clock.after_step(None, step)
    return traced


@pytest.mark.parametrize(("steps", "last"), [(1, 1), (3, 3), (10, 10), (None, 50)])
def test_the_first_steps_are_traced(steps, last):
    assert traced_steps(Clock(steps), 50) == list(range(1, last + 1))


def test_a_change_is_followed_by_a_few_traced_steps():
    assert traced_steps(Clock(), 50, lambda step: step == 20 and "cut") == [1, 2, 3, 20, 21, 22]


def test_the_same_kind_of_change_gets_ever_fewer_traces_and_another_kind_gets_its_own():
    traced = traced_steps(Clock(), 20_000, lambda step: "other" if step == 15_000 else "same")
    first, second = ([step for step in traced if step // 10_000 == half] for half in (0, 1))
    assert 3 < len(second) < len(first) < 40 and 15_000 in traced


def test_milestones_thin_out():
    assert list(filter(is_milestone, range(50))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48]
