"""An audit predicts one pass and step, and a watch sees them. Both must give the same causes."""

import pytest
import torch
from torch import nn

import gradwalk
from tests.debug.causes import test_cases as reports
from tests.debug.checks.helpers import mlp

X = torch.linspace(-1, 1, 15).view(5, 3)


def verdicts(report):
    return {finding.name: (finding.ok, finding.cause) for finding in report.findings}


def assert_both_agree(model, loss, optimizer):
    audited = gradwalk.audit(model, loss, optimizer=optimizer)
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(3):
            model.zero_grad()
            loss().backward()
            optimizer.step()
    assert verdicts(watch.report) == verdicts(audited) and watch.report.ok == audited.ok
    assert [w.cause for w in watch.report.warnings] == [w.cause for w in audited.warnings]
    return audited


LOSSES = {
    "whole": lambda m: m(X).square().mean(),
    "detached": lambda m: m[2](m[:2](X).detach()).square().mean(),
    "through numpy": lambda m: m[2](torch.from_numpy(m[:2](X).detach().numpy())).square().mean(),
    "head unused": lambda m: m[:2](X).square().mean(),
    "dead end": lambda m: [m(X), m[0](X).square().mean()][1],
    "rounded": lambda m: m[2](m[0](X).round()).square().mean(),
    "idle term": lambda m: m(X).square().mean() + m[0].weight.detach().norm(),
}


def replaced_head(model):
    held = list(model.parameters())
    model[2] = nn.Linear(4, 1)
    return held


def frozen_body(model):
    model[0].requires_grad_(False)
    return model.parameters()


def unregistered_scale(model):
    model.scales = [nn.Parameter(torch.ones(4))]
    model[0].register_forward_hook(lambda module, args, out: out * model.scales[0])
    return model.parameters()


HOLDINGS = {
    "all": nn.Module.parameters,
    "head left out": lambda model: model[0].parameters(),
    "head replaced": replaced_head,
    "body frozen": frozen_body,
    "unregistered": unregistered_scale,
}


@pytest.mark.parametrize("holding", HOLDINGS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", [torch.optim.SGD, type("Own", (torch.optim.AdamW,), {})])
def test_on_each_loss_and_optimizer(loss, holding, kind):
    model = mlp()
    optimizer = kind(HOLDINGS[holding](model), lr=0.01)
    if not LOSSES[loss](model).requires_grad:
        pytest.skip("backward raises")
    audited = assert_both_agree(model, lambda: LOSSES[loss](model), optimizer)
    assert audited.ok or (loss, holding) != ("whole", "all")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", reports.CASES, ids=lambda path: path.stem)
def test_on_the_bug_reports(path):
    """Each case makes its own tensor, so that is registered as the forward pass returns it."""
    case, model = reports.load(path), nn.ParameterDict({"spare": torch.ones(1)})

    def loss():
        output, wanted = case["case"]()
        if not (isinstance(wanted, nn.Parameter) and isinstance(output, torch.Tensor)):
            pytest.skip("it is about no parameter")
        model._parameters["wanted"] = wanted
        return output.sum() + model.spare.sum()

    audited = gradwalk.audit(model, loss)
    if "verify=True asks the engine" in audited["wanted"].message:  # as a watch always does
        audited = gradwalk.audit(model, loss, verify=True)
    with gradwalk.watch(model) as watch:
        loss().backward()
    assert verdicts(watch.report)["wanted"] == verdicts(audited)["wanted"]
