"""Loops that update their weights with no optimizer, so that there are passes and no steps."""

import pytest
import torch

from tests.debug.checks.helpers import is_clean, line_of, mlp, the_group, watched

#: No checkup falls between these passes.
LATE, LAST = 36, 45


def train_by_hand(weights, compute_loss, passes=LAST):
    """Returns the last pass that brought each weight a gradient."""
    weights, fed = list(weights), {}
    for number in range(1, passes + 1):
        compute_loss(torch.randn(5, 3), number).backward()
        with torch.no_grad():
            for index, weight in enumerate(weights):
                if weight.grad is not None:
                    weight -= 1e-3 * weight.grad
                    weight.grad, fed[index] = None, number
    return fed


class Withholds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_late):
        ctx.is_late = is_late
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None if ctx.is_late else gradient, None


def detached(h, is_late):
    return h.detach() if is_late else h  # <- cause


def withheld(h, is_late):
    return Withholds.apply(h, is_late)  # <- cause


def cut_at(late, cut=detached):
    fed = {}

    def program():
        model = mlp()

        def loss(x, number):
            return model[2](cut(model[0](x), number in late)).sum()

        fed.update(train_by_hand(model.parameters(), loss))

    return watched(program, None), fed


@pytest.mark.parametrize("cut", [detached, withheld])
def test_a_cut_that_comes_late(cut):
    report, fed = cut_at(range(LATE, 99), cut)
    [group] = report.groups
    assert [f.name for f in group.findings] == ["0.weight", "0.bias"] and fed[0] < fed[2]
    assert "<- cause" in line_of(group) and f"until backward pass {fed[0]}," in str(report)


@pytest.mark.parametrize(
    "late",
    [range(LATE, LATE + 5), range(0, 99, 2), [n for n in range(99) if n % 10 != 1], [LAST]],
)
def test_a_cut_that_comes_and_goes(late):
    assert is_clean(cut_at(late)[0])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_whole_model_that_is_cut_off_late(is_frozen):
    def program():
        encoder, head = mlp(3), mlp()

        def loss(x, number):
            encoder.requires_grad_(number < LATE or not is_frozen)
            return head(detached(encoder(x), number >= LATE)).sum()

        fed = train_by_hand([*encoder.parameters(), *head.parameters()], loss, 50)
        assert fed[0] == LATE - 1

    report = watched(program, None)
    assert is_clean(report) if is_frozen else len(the_group(report, "detached").findings) == 4


@pytest.mark.parametrize("has_model", [True, False])
def test_a_nan_in_backward_is_told_without_what_follows_from_it(has_model):
    def program():
        model = mlp() if has_model else None
        weights = list(model.parameters()) if model else [torch.ones(3, 1, requires_grad=True)]

        def loss(x, number):
            y = model(x) if model else x @ weights[0]
            return (y.square() * (number != LATE)).sqrt().sum()  # <- cause

        train_by_hand(weights, loss)
        assert weights[0].isnan().all()

    report = watched(program, None)
    assert the_group(report, "non-finite").line and f"backward pass {LATE}." in str(report)
