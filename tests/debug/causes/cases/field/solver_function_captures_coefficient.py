"""Learn a decay rate through a solver written as a custom autograd Function."""

import torch
from torch import nn

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)
    rate = nn.Parameter(torch.tensor(0.7))

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, start):
            ctx.factor = torch.exp(-rate)  # <- cause
            ctx.save_for_backward(start)
            return start * ctx.factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    start = nn.Linear(3, 2)(torch.randn(4, 3))
    shown = rate.item()
    end = Solve.apply(start)
    return end.pow(2).mean(), rate


def fixed():
    torch.manual_seed(0)
    rate = nn.Parameter(torch.tensor(0.7))

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, start, rate):
            ctx.factor = torch.exp(-rate)
            ctx.save_for_backward(start)
            return start * ctx.factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, -(grad * ctx.saved_tensors[0] * ctx.factor).sum()

    start = nn.Linear(3, 2)(torch.randn(4, 3))
    shown = rate.item()
    end = Solve.apply(start, rate)
    return end.pow(2).mean(), rate
