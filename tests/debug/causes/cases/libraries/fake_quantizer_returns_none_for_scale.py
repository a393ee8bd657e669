"""Learn a quantiser's scale through a straight-through autograd function."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)

    class Snap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return (x / scale).round().clamp(-8, 7) * scale

        @staticmethod
        def backward(ctx, grad):
            return grad, None  # <- cause

    layer, scale = nn.Linear(6, 3), nn.Parameter(torch.full((3, 1), 0.07))
    weight = Snap.apply(layer.weight, scale)  # <- cause
    return F.mse_loss(F.linear(torch.randn(5, 6), weight), torch.randn(5, 3)), scale


def fixed():
    torch.manual_seed(0)

    class Snap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return (x / scale).round().clamp(-8, 7) * scale

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    layer, scale = nn.Linear(6, 3), nn.Parameter(torch.full((3, 1), 0.07))
    weight = Snap.apply(layer.weight / scale, 1.0) * scale
    return F.mse_loss(F.linear(torch.randn(5, 6), weight), torch.randn(5, 3)), scale
