"""`all_cuts` and `verify`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradwalk
from tests.debug.checks.helpers import (
    is_clean,
    line_of,
    mlp,
    the_group,
    the_warning,
    train,
    watched,
)

X = torch.linspace(-1, 1, 15).view(5, 3)


def test_each_cut_is_listed_once_unless_it_is_marked():
    model = mlp(3)

    def loss():
        y, size = model(X), model[0].weight.norm()
        for _ in range(3):
            y = y * y.detach()  # first
        meant = model(X).detach()  # gradwalk: ignore
        logged = y.detach().mean()  # noqa: F841
        return (y * meant * size.data).sum()  # second

    assert is_clean(gradwalk.audit(model, loss))
    report = gradwalk.audit(model, loss, all_cuts=True)
    assert report.ok and [line_of(w).split()[-1] for w in report.warnings] == ["first", "second"]


def function(forward, backward):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Own


@pytest.mark.parametrize(
    "forward, backward",
    [
        (torch.sin, lambda x, grad: grad * x.cos()),
        (torch.sin, lambda x, grad: grad * x.sin()),
        (torch.exp, lambda x, grad: grad * x.exp() * 1.1),
        (torch.relu, lambda x, grad: grad * (x > 0)),
        (lambda x: x.softmax(1), lambda x, grad: grad * x.softmax(1) * (1 - x.softmax(1))),
        (lambda x: x.cumsum(1), lambda x, grad: grad.cumsum(1)),
        (lambda x: x.cumsum(1), lambda x, grad: grad.flip(1).cumsum(1).flip(1)),
    ],
)
def test_a_custom_backward_against_gradcheck(forward, backward):
    own, model = function(forward, backward), mlp(3)
    at = model(X).detach().double().requires_grad_()
    is_right = torch.autograd.gradcheck(own.apply, at, raise_exception=False)

    def program():
        train(model, lambda x: own.apply(model(x)).square().sum())  # <- cause

    report = watched(program, verify=True)
    assert is_clean(report) if is_right else the_warning(report, "wrong-gradient")


def test_verifying_changes_no_result():
    noisy = function(lambda x: x * torch.rand_like(x), lambda x, grad: grad / 2)

    def program():
        torch.manual_seed(0)
        model = mlp(3)
        train(model, lambda x: checkpoint(noisy.apply, model(x), use_reentrant=False).sum())
        results.append([*model.parameters(), torch.get_rng_state()])

    results = []
    program()
    watched(program, verify=True)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("keeps_random_state", [False, True])
def test_a_recomputation_that_draws_again(is_reentrant, keeps_random_state):
    model = mlp(64)

    def block(h):
        return torch.dropout(model[2](h), 0.5, True).sin()  # <- cause

    def loss(x):
        options = {"use_reentrant": is_reentrant, "preserve_rng_state": keeps_random_state}
        return checkpoint(block, model[0](x), **options).sum()

    report = watched(lambda: train(model, loss), verify=True)
    assert is_clean(report) if keeps_random_state else the_group(report, "recomputed-differently")


def test_a_function_that_cannot_be_verified_shows_in_the_one_line():
    class Calls(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            return other(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient, None

    model = mlp()
    report = watched(lambda: train(model, lambda x: Calls.apply(model(x), abs).sum()), verify=True)
    assert "Calls was not verified" in report._content.scope


def test_masks_come_last_and_indices_are_not_named():
    def loss(x):
        h = model(x)
        chosen = h.gather(1, h.topk(2).indices)
        masked = h * (h > 0)
        return chosen.sum() + masked.sum() + (h * h.detach()).sum()

    model = mlp(3)
    report = watched(lambda: train(model, loss), all_cuts=True)
    assert [warning.cause for warning in report.warnings] == ["detached", "non-differentiable"]
