"""Every answer on random programs equals the engine's."""

import pytest
import torch

import gradwalk
from tests.support import engine_reaches, leaf

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def without_grad(a, b):
    with torch.no_grad():
        return [a + b]


def in_place(a, b):
    if not a.is_leaf and a._base is None:
        a.add_(b.clone())
    return []


def through_a_view(a, b):
    base = a.clone()
    stale = base[:]
    base[:1] += b[:1]
    return [base, stale]


# No op here saves a tensor for backward, so that in-place writes never make the engine raise.
OPS = [
    lambda a, b: [a + b],
    lambda a, b: [a - b.sum()],
    lambda a, b: [a.view(2, 2).t().reshape(4)],
    lambda a, b: [a[:]],
    lambda a, b: [t.clone() for t in torch.stack([a, b]).unbind()],
    lambda a, b: list(torch.cat([a, b]).split(4)),
    lambda a, b: [a.sort().values],
    lambda a, b: list(torch._foreach_add([a, b], [a, b])),
    lambda a, b: [Identity.apply(a)],
    lambda a, b: [a.detach()],
    lambda a, b: [a.detach().clone().requires_grad_()],
    lambda a, b: [(a > b).float()],
    lambda a, b: [torch.zeros_like(a)],
    without_grad,
    in_place,
    through_a_view,
]

index = st.integers(0, 1000)


@hypothesis.settings(max_examples=500, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    trainable=st.lists(st.booleans(), min_size=1, max_size=5),
    steps=st.lists(st.tuples(st.sampled_from(OPS), index, index), min_size=3, max_size=30),
    picks=st.lists(index, min_size=1, max_size=3),
)
def test_answers_equal_the_engines(trainable, steps, picks):
    tensors = [leaf(4).requires_grad_(flag) for flag in trainable]
    for op, a, b in steps:
        tensors += op(tensors[-1 - a % len(tensors)], tensors[b % len(tensors)])
    outputs = [tensors[-1 - pick % len(tensors)] for pick in picks]
    try:
        expected = engine_reaches(outputs, tensors)
        of_each = [engine_reaches(output, tensors) for output in tensors]
    except RuntimeError:
        hypothesis.reject()

    assert gradwalk.reachable(outputs, tensors) == expected
    assert [gradwalk.reachable(outputs, t) for t in tensors] == expected
    assert gradwalk.reachable(tensors, tensors, each=True) == of_each
    assert [gradwalk.path(outputs, t) is not None for t in tensors] == expected
    reached_leaves = {id(t) for t, hit in zip(tensors, expected) if hit and t.is_leaf}
    assert sorted(map(id, gradwalk.leaves(outputs))) == sorted(reached_leaves)
