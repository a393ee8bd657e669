"""Train a hand-written low-rank adapter on a frozen layer."""

import torch
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    base = nn.Linear(6, 5).requires_grad_(False)
    down = nn.Parameter(torch.zeros(6, 2))  # <- cause
    up = nn.Parameter(torch.zeros(2, 5))
    x = torch.randn(4, 6)
    y = base(x) + x @ down @ up  # <- cause
    change = (down @ up).detach().norm()
    return y.pow(2).mean(), up


def fixed():
    torch.manual_seed(0)
    base = nn.Linear(6, 5).requires_grad_(False)
    down = nn.Parameter(torch.randn(6, 2) * 0.3)
    up = nn.Parameter(torch.zeros(2, 5))
    x = torch.randn(4, 6)
    y = base(x) + x @ down @ up
    change = (down @ up).detach().norm()
    return y.pow(2).mean(), up
