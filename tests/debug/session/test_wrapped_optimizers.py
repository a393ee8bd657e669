"""A step that an optimizer hands to an inner one is one step."""

import pytest
import torch
from torch import nn

import gradwalk


class Container(torch.optim.Optimizer):
    def __init__(self, model):
        self.parts = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in model]
        super().__init__(model.parameters(), {"lr": 0.01})

    def step(self):
        for part in self.parts:
            part.step()


class Subclass(torch.optim.SGD):
    def __init__(self, model):
        torch.optim.SGD(model.parameters())  # torch hooks a class's step once it has an instance
        super().__init__(model.parameters(), lr=0.01)

    def step(self):
        super().step()


@pytest.mark.parametrize("kind", [Container, Subclass])
@pytest.mark.parametrize("cut_from", [20, 100])
def test_each_step_counts_once(kind, cut_from):
    model, steps = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), []
    with gradwalk.watch(model, on_step=lambda step, values: steps.append(step)) as watch:
        optimizer = kind(model)
        for step in range(1, 41):
            optimizer.zero_grad()
            h = model[0](torch.randn(4, 3))
            model[1](h.detach() if step >= cut_from else h).square().mean().backward()
            optimizer.step()
    found = [(group.cause, group.step) for group in watch.report.groups]
    assert found == ([("detached", 20)] if model[0].weight.grad is None else []), watch.report
    assert watch.report.complete and "Watched 40 optimizer steps" in str(watch.report)
    assert steps == list(range(1, 41))
