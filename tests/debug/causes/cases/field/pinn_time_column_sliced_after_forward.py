"""Get du/dt of a physics-informed network whose input holds space and time as columns."""

import torch
from torch import nn

CAUSE = "derived-input"


def case():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 1))
    points = torch.rand(9, 3, requires_grad=True)
    u = net(points)
    plot_values = u.detach().numpy()
    t = points[:, 2:3]  # <- cause
    return u, t


def fixed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 1))
    space = torch.rand(9, 2)
    t = torch.rand(9, 1, requires_grad=True)
    points = torch.cat([space, t], dim=1)
    u = net(points)
    plot_values = u.detach().numpy()
    return u, t
