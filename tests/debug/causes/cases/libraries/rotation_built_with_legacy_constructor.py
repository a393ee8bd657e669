"""Recover the angle between two point sets."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "rewrapped"
ALSO = ["left-torch"]


def case():
    torch.manual_seed(0)
    angle, offset = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(2))
    cos, sin = angle.cos(), angle.sin()
    rotation = torch.Tensor([[cos, -sin], [sin, cos]])  # <- cause
    points = torch.randn(10, 2)
    return F.mse_loss(points @ rotation.T + offset, points.flip(1)), angle


def fixed():
    torch.manual_seed(0)
    angle, offset = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(2))
    cos, sin = angle.cos(), angle.sin()
    rotation = torch.stack([cos, -sin, sin, cos]).view(2, 2)
    points = torch.randn(10, 2)
    return F.mse_loss(points @ rotation.T + offset, points.flip(1)), angle
