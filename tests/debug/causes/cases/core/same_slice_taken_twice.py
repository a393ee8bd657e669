"""Differentiate with respect to the time channel, which the model also slices out for itself."""

import torch
from torch import nn

CAUSE = "derived-input"


def case():
    net = nn.Sequential(nn.Linear(2, 9), nn.Tanh(), nn.Linear(9, 1))
    grid = torch.rand(6, 1, 2, requires_grad=True)
    rate = torch.rand(6, 1, requires_grad=True)
    level = net(torch.cat([grid[..., 0], rate], dim=1))
    time = grid[..., 0]  # <- cause
    return level, time


def fixed():
    net = nn.Sequential(nn.Linear(2, 9), nn.Tanh(), nn.Linear(9, 1))
    grid = torch.rand(6, 1, 2, requires_grad=True)
    rate = torch.rand(6, 1, requires_grad=True)
    time = grid[..., 0]
    return net(torch.cat([time, rate], dim=1)), time
