"""A term of the loss that trains nothing. The oracle: the gradients are the same without it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal

import gradwalk
from tests.debug.checks.helpers import is_clean, line_of, mlp, sgd, the_warning, train, watched

CRITIC = mlp()


def detached(model, y):
    return y.detach().square().mean()  # <- cause


def weights_data(model, y):
    return sum(p.data.square().sum() for p in model.parameters())  # <- cause


def summed_without_grad(model, y):
    with torch.no_grad():
        return model[0].weight.sum()  # <- cause


def as_new_tensor(model, y):
    return torch.tensor([row.norm() for row in y]).mean()  # <- cause


def rounded(model, y):
    return (y.round() - 1).square().mean()  # <- cause


def thresholded(model, y):
    return (y > 0).float().mean()  # <- cause


def sampled(model, y):
    policy = Normal(y, 1.0)
    action = policy.sample()  # <- cause
    return (
        0.2 * policy.log_prob(action).sum(1, keepdim=True) - CRITIC(action)
    ).mean() - 0.2 * policy.log_prob(action).sum(1).mean()


def scored_by_another_model(model, y):
    return CRITIC(y.detach()).mean()  # <- cause


def constant_gradient(model, y):
    [slope] = torch.autograd.grad(y.sum(), model[0].weight, retain_graph=True)  # <- cause
    return F.relu(slope.norm() - 0.1)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    "term, cause",
    [
        (detached, "detached"),
        (weights_data, "detached"),
        (summed_without_grad, "no-grad"),
        (as_new_tensor, "rewrapped"),
        (rounded, "zero-gradient"),
        (thresholded, "non-differentiable"),
        (sampled, "non-differentiable"),
        (scored_by_another_model, "detached"),
        (constant_gradient, "no-create-graph"),
    ],
)
def test_the_cut_and_the_line_that_adds_the_term(term, cause):
    model, x = mlp(3), torch.randn(5, 3)

    def loss(x, weight=0.1):
        y = model(x)
        return y.square().mean() + weight * term(model, y)  # <- added

    with_term, without = (torch.autograd.grad(loss(x, w), [*model.parameters()]) for w in (0.1, 0))
    torch.testing.assert_close(with_term, without)
    for report in (gradwalk.audit(model, lambda: loss(x)), watched(lambda: train(model, loss))):
        added = line_of(the_warning(report, cause).places["added"])
        assert "<- added" in added or (term is sampled and "CRITIC" in added)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_term_that_is_a_python_number(is_wrapped):
    model = mlp()

    def loss(x):
        y = model(x)
        task = y.square().mean()
        penalty = y.abs().mean().item()  # <- cause
        return task + 0.1 * (torch.tensor(penalty) if is_wrapped else penalty)

    assert "item()" in the_warning(watched(lambda: train(model, loss)), "left-torch").fix


def simsiam(model, x):
    a, b = model(x), model(x.flip(0))
    return -(F.cosine_similarity(a, b.detach()) + F.cosine_similarity(b, a.detach())).mean()


def self_distillation(model, x):
    teacher, student = model(x * 2).detach().log_softmax(1), model(x).log_softmax(1)
    return (teacher.exp() * teacher).sum() - (teacher.exp() * student).sum()


def old_policy(model, x):
    with torch.no_grad():
        old = model(x).log_softmax(1)
    return (old - model(x).log_softmax(1)).mean()


def straight_through(model, x):
    soft = model(x).softmax(1)
    hard = F.one_hot(soft.argmax(1), 3).float()
    return ((hard - soft.detach() + soft) * x).sum()


def rounded_straight_through(model, x):
    y = model(x)
    return (y + (y.round() - y).detach()).mean()


def running_baseline(model, x):
    cost = model(x).square().mean()
    return cost - 0.9 * cost.detach() - model(x).mean().item()


def copied_target(model, x):
    return model(x).square().mean() + copy.deepcopy(model)(x).detach().mean()


def adversarial(normalise):
    def loss(model, x):
        clean = model(x.requires_grad_()).square().mean()
        [slope] = torch.autograd.grad(clean, x, retain_graph=True)
        return clean + model(x + 0.1 * normalise(slope)).square().mean()

    return loss


def elastic_weights(model, x):
    [slope] = torch.autograd.grad(model(x).square().mean(), model[0].weight)
    return model(x).mean() + (slope.square() * model[0].weight.square()).sum()


def cached_gradient(model, x):
    y = model(x)
    constant = y.detach().requires_grad_()
    [slope] = torch.autograd.grad(constant.square().sum(), constant)
    return (y * slope).sum()


def matched_targets(model, x):
    y = model(x)
    with torch.no_grad():
        costs = torch.cdist(y, x)
    order = costs.numpy().argmin(1)
    targets = x[torch.as_tensor(order)]
    return (y - targets).abs().mean() + targets.square().mean()


def weighted_by_its_own_size(model, x):
    first, second = model(x).square().mean(), model(x).abs().mean()
    return first / first.detach() + second * (first / second).item() + torch.ones(())


@pytest.mark.parametrize(
    "loss",
    [
        simsiam,
        self_distillation,
        old_policy,
        straight_through,
        rounded_straight_through,
        running_baseline,
        copied_target,
        adversarial(torch.sign),
        adversarial(F.normalize),
        elastic_weights,
        cached_gradient,
        matched_targets,
        weighted_by_its_own_size,
    ],
)
def test_a_stop_gradient_that_is_meant(loss):
    model = mlp(3)
    assert is_clean(gradwalk.audit(model, lambda: loss(model, torch.randn(5, 3))))
    assert is_clean(watched(lambda: train(model, lambda x: loss(model, x))))


def test_a_probe_with_an_optimizer_of_its_own():
    def program():
        model, probe = mlp(3), mlp()
        optimizers = sgd(model), sgd(probe)
        for _ in range(4):
            y = model(torch.randn(5, 3))
            (y.square().mean() + probe(y.detach()).mean()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert is_clean(watched(program))


def test_a_cut_that_fails_parameters_gets_no_warning_besides():
    model, head = mlp(3), mlp()

    def loss():
        h = model(torch.ones(3)).detach()
        return head(h).sum() + h.square().sum()

    report = gradwalk.audit(torch.nn.ModuleList([model, head]), loss)
    assert [group.cause for group in report.groups] == ["detached"] and not report.warnings


def test_a_term_that_is_switched_on_late_and_stepped_with_a_closure():
    def program():
        model = mlp(3)
        optimizer = sgd(model)

        def closure():
            y = model(torch.ones(3))
            (y.sum() + (detached(model, y) if step > 5 else 0)).backward()

        for step in range(8):  # noqa: B007
            optimizer.step(closure)
            optimizer.zero_grad()

    assert the_warning(watched(program, None), "detached").step == 7


def test_explain_warns_for_a_model_and_sees_into_compiled_code():
    model = mlp(3)

    @torch.compile(backend="aot_eager")
    def loss(x):
        y = model(x)
        return y.sum() + detached(model, y)

    with gradwalk.trace():
        assert the_warning(gradwalk.explain(loss(torch.ones(3)), model), "detached")
