"""Integrate a field that is the gradient of a potential, by a solver that is a custom Function."""

import torch
from torch import nn

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)
    potential, asked = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), []

    def field(y):
        energy = potential(y).sum()  # <- cause
        asked.append((energy, y))  # what the field hands to autograd.grad
        return torch.zeros_like(y)

    class AdjointSolve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y + 0.1 * field(y)

        @staticmethod
        def backward(ctx, grad):
            return grad

    AdjointSolve.apply(torch.randn(3, 2, requires_grad=True))  # <- cause
    return asked[0]


def fixed():
    torch.manual_seed(0)
    potential, asked = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), []

    def field(y):
        with torch.enable_grad():
            energy = potential(y).sum()
        asked.append((energy, y))  # what the field hands to autograd.grad
        return torch.zeros_like(y)

    class AdjointSolve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y + 0.1 * field(y)

        @staticmethod
        def backward(ctx, grad):
            return grad

    AdjointSolve.apply(torch.randn(3, 2, requires_grad=True))
    return asked[0]
