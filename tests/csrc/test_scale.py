"""Shapes on which a careless walk is exponential or quadratic. benchmarks/scale.py times them."""

import torch

import gradwalk
from tests.support import leaf


def test_a_ladder_with_exponentially_many_paths():
    a = b = x = leaf()
    with gradwalk.trace():
        for _ in range(2000):
            a, b = a + b, a - b
        report = gradwalk.explain(a, [x, leaf()])
    assert [finding.cause for finding in report.findings] == [None, "unused"]
    assert gradwalk.stats(a).depth == 2000 == len(gradwalk.path(a, x)) - 1


def test_one_node_with_100_000_edges_and_as_many_inputs():
    inputs = [torch.ones(1, requires_grad=True) for _ in range(100_001)]
    y = torch.cat(inputs[:-1])
    assert gradwalk.reachable(y, inputs) == [True] * 100_000 + [False]
    assert len(gradwalk.leaves(y)) == gradwalk.stats(y).edges == 100_000


def test_20_000_inputs_behind_one_cut():
    inputs = [torch.ones(1, requires_grad=True) for _ in range(20_000)]
    with gradwalk.trace():
        report = gradwalk.explain(torch.cat(inputs).detach(), inputs)
    assert [len(group.findings) for group in report.groups] == [20_000]
    assert len(str(report)) < 1000
