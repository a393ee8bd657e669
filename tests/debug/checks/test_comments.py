"""`# gradwalk: ignore` marks a line as meant."""

import pytest
import torch
from torch import nn

import gradwalk
from tests.debug.checks.helpers import is_clean, mlp, train, watched
from tests.support import leaf


def test_a_finding_is_ignored_but_an_assertion_still_fails():
    model = nn.ModuleList([mlp(3), mlp()])

    def loss():
        return model[1](model[0](torch.ones(3)).detach()).sum()  # gradwalk: ignore

    report = gradwalk.audit(model, loss)
    assert (
        is_clean(report) and report["0.0.weight"].cause == "detached" and "ignored" in str(report)
    )
    with gradwalk.trace(), pytest.raises(AssertionError, match="detached"):
        gradwalk.testing.assert_reachable(loss(), model)


def test_warnings_are_ignored_on_their_line_or_on_their_block():
    model, kept = mlp(), []

    def loss(x):
        y = model(x)
        kept.append(y)  # gradwalk: ignore
        with torch.no_grad():  # gradwalk: ignore
            size = y.norm()
        return y.sum() + size + y.detach().square().sum()  # gradwalk: ignore

    assert is_clean(watched(lambda: train(model, loss)))


def test_a_pass_that_raises_cannot_be_meant():
    x = leaf()
    with gradwalk.trace():
        y = x.exp().add_(1)  # gradwalk: ignore
        assert not gradwalk.explain(y, x).ok
