"""Inside an op, torch announces no inner op to a trace. See Note [Muting]."""

import contextlib
import threading

import pytest
import torch

from gradwalk import explain, trace
from gradwalk._walk.load import C
from tests.support import leaf

_actions = []
_library = torch.library.Library("gradwalk_muting", "DEF")
_library.define("act(Tensor x) -> Tensor")
_library.impl("act", lambda x: (_actions.pop()(), x.clone())[1], "CompositeImplicitAutograd")


def inside_an_op(action):
    results = []
    _actions.append(lambda: results.append(action()))
    torch.ops.gradwalk_muting.act(torch.ones(1))
    return results[0]


def profiler():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


def names(profile):
    return [event.name for event in profile.events() if event.name.startswith("aten::")]


def assert_records(recorded):
    x = leaf()
    before = recorded.ops
    y = x.detach()
    assert recorded.ops == before + 1
    assert explain(y, x, trace=recorded).findings[0].cause == "detached"


@pytest.mark.skipif(torch.__version__ >= (2, 17), reason="muting is off where it is not known safe")
def test_inner_ops_are_not_announced_on_any_thread():
    seen = []

    def look():
        seen.append((inside_an_op(C.announces_operators), C.announces_operators()))

    with trace():
        look()
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert seen == [(False, True)] * 2 and not C.announces_operators()


def test_a_trace_may_close_inside_an_op():
    recorded = trace().__enter__()
    inside_an_op(recorded.__exit__)
    assert not C.announces_operators()
    with trace() as later:
        assert_records(later)


def test_one_trace_may_close_and_another_open_inside_an_op():
    first, second = trace().__enter__(), trace()
    inside_an_op(lambda: (first.__exit__(), second.__enter__()))
    try:
        assert_records(second)
    finally:
        second.__exit__()
    assert not C.announces_operators()


def test_recording_goes_on_after_an_op_has_raised_or_run_backward():
    def backward():
        with torch.enable_grad():
            leaf().exp().sum().backward()

    with trace() as recorded:
        with pytest.raises(ZeroDivisionError):
            inside_an_op(lambda: 1 / 0)
        assert_records(recorded)
        inside_an_op(backward)
        assert_records(recorded)


def test_a_profiler_inside_an_op_sees_what_it_would_without_a_trace():
    def profiled():
        with profiler() as profile:
            torch.ones(2, 2).matmul(torch.ones(2))
        return names(profile)

    plain = inside_an_op(profiled)
    with trace() as recorded:
        assert inside_an_op(profiled) == plain != []
        assert_records(recorded)


def test_a_profiler_that_starts_inside_an_op_goes_on_beside_the_trace():
    with trace() as recorded, contextlib.ExitStack() as stack:
        profile = inside_an_op(lambda: stack.enter_context(profiler()))
        torch.ones(2, 2).matmul(torch.ones(2))
        assert_records(recorded)
    assert {"aten::matmul", "aten::mv"} <= set(names(profile))
