"""Probabilities as the input of a loss that wants logits, or their logarithms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwalk
from tests.debug.checks.helpers import is_clean, line_of, mlp, the_warning, train, watched

LABELS = torch.tensor([0, 1, 2, 3, 0])
HOT = F.one_hot(LABELS).float()


def kl(y, target=HOT):
    return F.kl_div(y, target, reduction="batchmean")


def ctc(y):
    return F.ctc_loss(y[:, None], torch.tensor([[1, 2]]), [5], [2])


def under_autocast(y):
    with torch.autocast("cpu"):
        return F.cross_entropy(y.bfloat16(), LABELS)


def logged_through_a_view(y):
    copy = y.softmax(1).clone()
    copy.view(-1).log_()
    return F.nll_loss(copy, LABELS)


def only_for_a_metric(y):
    F.cross_entropy(y.softmax(1), LABELS).item()
    return F.cross_entropy(y, LABELS)


BROKEN = {
    "cross_entropy": lambda y: F.cross_entropy(y.softmax(1), LABELS),  # <- cause
    "nll_loss": lambda y: F.nll_loss(F.softmax(y, 1), LABELS),  # <- cause
    "bce": lambda y: F.binary_cross_entropy_with_logits(y.sigmoid(), HOT),  # <- cause
    "soft_margin": lambda y: F.soft_margin_loss(y.sigmoid_(), 2 * HOT - 1),  # <- cause
    "kl_div": lambda y: kl(torch.special.softmax(y, 1)),  # <- cause
    "ctc": lambda y: ctc(y.softmax(1)),  # <- cause
    "CrossEntropyLoss": lambda y: nn.CrossEntropyLoss()(nn.Softmax(1)(y), HOT),  # <- cause
    "BCEWithLogitsLoss": lambda y: nn.BCEWithLogitsLoss()(nn.Sigmoid()(y), HOT),  # <- cause
    "NLLLoss": lambda y: nn.NLLLoss()(torch.special.expit(y), LABELS),  # <- cause
    "views": lambda y: kl(y.softmax(1).T.contiguous().T.reshape(5, 4).flatten(1)),  # <- cause
    "casts": lambda y: kl(y.softmax(1).double().type_as(HOT).to("cpu")),  # <- cause
    "slices": lambda y: kl(y.softmax(1)[LABELS][1:].chunk(2)[1], HOT[:2]),  # <- cause
    "autocast": lambda y: under_autocast(y.softmax(1)),  # <- cause
}
HEALTHY = {
    "log_softmax": lambda y: F.cross_entropy(y.log_softmax(1), y.softmax(1)),
    "gate": lambda y: F.cross_entropy(y.softmax(1) * y, LABELS),
    "gate_in_place": lambda y: F.cross_entropy(y.sigmoid().clone().mul_(y), LABELS),
    "target": lambda y: F.cross_entropy(y, y.flip(0).softmax(1)),
    "target_of_a_constant": lambda y: kl(HOT, y.softmax(1)),
    "weight": lambda y: F.binary_cross_entropy_with_logits(y, HOT, y.detach().sigmoid()),
    "log": lambda y: F.nll_loss(y.softmax(1).log(), LABELS),
    "log_in_place": logged_through_a_view,
    "bce": lambda y: F.binary_cross_entropy(y.sigmoid(), HOT) + F.cross_entropy(y, LABELS),
    "joined": lambda y: F.cross_entropy(torch.cat([y.sigmoid(), y], 1)[:, 4:], LABELS),
    "broadcast": lambda y: F.cross_entropy(*torch.broadcast_tensors(y.softmax(1), y)[::-1]),
    "cast_like": lambda y: F.cross_entropy(y.double().type_as(y.softmax(1)), LABELS),
    "metric": only_for_a_metric,
}


@pytest.fixture(params=["audit", "watch"])
def report_on(request):
    model = mlp(4)
    if request.param == "audit":
        return lambda loss: gradwalk.audit(model, lambda: loss(model(torch.randn(5, 3))))
    return lambda loss: watched(lambda: train(model, lambda x: loss(model(x))))


@pytest.mark.parametrize("name", BROKEN)
def test_probabilities_are_warned_of(name, report_on):
    warning = the_warning(report_on(BROKEN[name]), "squashed-twice")
    assert f'"{name}"' in line_of(warning)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_losses_are_not(name, report_on):
    assert is_clean(report_on(HEALTHY[name]))


@pytest.mark.parametrize(
    "squash, loss, says, fixed",
    [
        (nn.Softmax(1), nn.CrossEntropyLoss(), "from before this softmax()", nn.Identity()),
        (nn.Softmax(1), nn.NLLLoss(), "log_softmax()", nn.LogSoftmax(1)),
        (nn.Sigmoid(), nn.NLLLoss(), "logsigmoid()", nn.LogSigmoid()),
    ],
)
def test_the_fix_gives_a_confident_mistake_a_gradient(squash, loss, says, fixed, report_on):
    def compute(last, y):
        y = last(y)  # <- cause
        return loss(y, LABELS)  # <- loss

    def gradient(last):
        wrong = (10 - 20 * HOT).requires_grad_()
        return torch.autograd.grad(compute(last, wrong), wrong)[0].abs().max()

    warning = the_warning(report_on(lambda y: compute(squash, y)), "squashed-twice")
    assert says in warning.fix and "<- loss" in line_of(warning.places["loss"])
    assert is_clean(report_on(lambda y: compute(fixed, y)))
    assert gradient(squash) < 0.1 < gradient(fixed)
