"""Train with torch.func.grad and a hand-written update."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
weights = {name: value.detach() for name, value in model.named_parameters()}


def loss_of(weights, x):
    return (torch.func.functional_call(model, weights, (x,)) - x[:, :1]).square().mean()


for step in range(6):
    grads, loss = torch.func.grad_and_value(loss_of)(weights, torch.randn(8, 4))
    weights = {name: value - 0.1 * grads[name] for name, value in weights.items()}
    print(step, loss.item())
