import unittest

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk.testing import assert_reachable, assert_unreachable
from tests.support import leaf


def test_a_module_may_have_frozen_parameters_but_not_only_those():
    model = nn.Linear(3, 3)
    model.bias.requires_grad_(False)
    assert_reachable(model(leaf()), model)
    with pytest.raises(AssertionError, match="frozen"):
        assert_reachable(model(leaf()), model.bias)
    with pytest.raises(AssertionError, match="No parameter of Linear is trainable"):
        assert_reachable(model(leaf()), model.requires_grad_(False))


def test_the_failure_is_the_diagnosis():
    model = nn.Linear(3, 3)
    with gradwalk.trace(), pytest.raises(AssertionError, match=r"(?s)detached.*\.detach\(\).*fix"):
        assert_reachable(model(leaf()).detach(), model)


def test_a_leak_shows_its_path():
    teacher = nn.Linear(3, 3)
    assert_unreachable(teacher(leaf()).detach() + leaf(), teacher)
    with gradwalk.trace(), pytest.raises(AssertionError) as caught:
        target = teacher(leaf()).tanh()
        assert_unreachable(target.sum(), teacher)
    assert "TanhBackward0" in str(caught.value) and "target = teacher" in str(caught.value)


def test_a_hidden_graph_does_not_pass_for_a_cut():
    teacher = nn.Linear(3, 3)
    with pytest.raises(AssertionError, match="reentrant checkpoint"):
        assert_unreachable(checkpoint(teacher, leaf(), use_reentrant=True), teacher)


def test_under_unittest_it_is_a_failure_without_gradwalks_frames():
    result = unittest.TestResult()
    unittest.FunctionTestCase(lambda: assert_reachable(leaf(), torch.ones(1))).run(result)
    [(_, text)] = result.failures
    assert "requires_grad is False" in text and "gradwalk/testing.py" not in text
