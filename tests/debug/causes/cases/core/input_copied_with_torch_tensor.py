"""Get an input gradient from a forward pass that first converts its input's dtype."""

import torch
from torch import nn

CAUSE = "rewrapped"


def case():
    layer = nn.Linear(3, 2).double()
    probe = torch.rand(4, 3, requires_grad=True)
    converted = torch.tensor(probe, dtype=torch.float64)  # <- cause
    return layer(converted), probe


def fixed():
    layer = nn.Linear(3, 2).double()
    probe = torch.rand(4, 3, requires_grad=True)
    converted = probe.to(torch.float64)
    return layer(converted), probe
