"""A layer is fed zeros, to serve as a learnt constant, and a correct Function stores each stage of a solver."""

import torch
from torch import nn


class Store(torch.autograd.Function):
    @staticmethod
    def forward(ctx, stages, slope, index):
        ctx.index, stages = index, stages.clone()
        stages[index] = slope
        return stages

    @staticmethod
    def backward(ctx, grad):
        others = grad.clone()
        others[ctx.index] = 0
        return others, grad[ctx.index], None


torch.manual_seed(0)
force = nn.Linear(1, 1)
optimizer = torch.optim.SGD(force.parameters(), lr=0.05)
shares = torch.tensor([0.5, 0.0, 0.5])

for step in range(40):
    stages = torch.zeros(3, 1)
    for index in range(3):
        stages = Store.apply(stages, force(torch.zeros(1)), index)
    loss = (shares @ stages + 2).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(step, f"{loss.item():.4f}", f"{force.bias.item():.4f}")
