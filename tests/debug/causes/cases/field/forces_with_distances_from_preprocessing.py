"""Get atomic forces as the gradient of a learned energy with respect to positions."""

import torch
from torch import nn

CAUSE = "enabled-late"


def case():
    torch.manual_seed(0)
    potential = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))
    positions = torch.randn(6, 3)
    src, dst = torch.triu_indices(6, 6, offset=1)
    lengths = (positions[src] - positions[dst]).norm(dim=1, keepdim=True)
    shortest = lengths.min().item()
    positions.requires_grad_(True)  # <- cause
    energy = potential(lengths).sum()
    return energy, positions


def fixed():
    torch.manual_seed(0)
    potential = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))
    positions = torch.randn(6, 3)
    src, dst = torch.triu_indices(6, 6, offset=1)
    positions.requires_grad_(True)
    lengths = (positions[src] - positions[dst]).norm(dim=1, keepdim=True)
    shortest = lengths.min().item()
    energy = potential(lengths).sum()
    return energy, positions
