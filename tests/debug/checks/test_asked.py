"""Tensors that a program asks about. The engine's own answer is the oracle."""

import pytest
import torch

from tests.debug.checks.helpers import is_clean, mlp, the_group, the_warning, train, watched
from tests.support import leaf


@pytest.mark.parametrize("is_cut", [False, True])
def test_an_input_of_autograd_grad(is_cut):
    def program():
        x, other = leaf(), leaf()
        y = (x.detach() if is_cut else x) * other  # <- cause
        slope, _ = torch.autograd.grad(y.sum(), [x, other], allow_unused=True)
        assert (slope is None) == is_cut

    report = watched(program)
    assert "`x`" in the_warning(report, "detached").message if is_cut else is_clean(report)


def test_the_leaves_of_a_backward_with_no_model():
    def program():
        position = leaf()
        position.exp().sum().backward()

    assert [finding.name for finding in watched(program).findings if finding.ok] == ["position"]


def test_a_nan_in_the_gradient_of_a_bare_tensor():
    def program():
        x = torch.zeros(3, requires_grad=True)
        (x.sqrt() * 0).sum().backward()  # <- cause
        assert x.grad.isnan().all()

    the_group(watched(program), "non-finite")


def test_an_input_that_never_required_grad_and_whose_grad_is_read():
    def program():
        model, image = mlp(), torch.rand(3)
        model(image).backward()
        assert image.grad is None

    [warning] = watched(program).warnings
    assert warning.cause == "frozen" and "`image`" in warning.message


def test_a_grad_that_is_read_of_a_tensor_which_fed_no_pass():
    def program():
        model, spare = mlp(), leaf()
        train(model, lambda x: model(x).sum(), steps=1)
        assert spare.grad is None

    assert is_clean(watched(program))


def test_a_gradient_penalty_is_no_question_gone_wrong():
    def program():
        model = mlp()

        def loss(x):
            y = model(x.requires_grad_()).sum()
            return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

        train(model, loss)

    assert is_clean(watched(program))


@pytest.mark.parametrize("is_cut", [False, True])
def test_parameters_that_no_optimizer_holds(is_cut):
    def program():
        model = mlp()
        hidden = model[0](torch.ones(3))
        loss = model[2](hidden.detach() if is_cut else hidden)  # <- cause
        slopes = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        assert (slopes[0] is None) == is_cut

    report = watched(program)
    assert the_warning(report, "detached") if is_cut else is_clean(report)
    assert len(report.findings) == (2 if is_cut else 4)
