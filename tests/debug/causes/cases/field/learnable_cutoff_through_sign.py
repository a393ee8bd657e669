"""Learn the cut-off that turns an error map into a binary mask."""

import torch
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    cutoff = nn.Parameter(torch.tensor(0.4))
    errors, features = torch.rand(3, 8), nn.Linear(5, 8)(torch.randn(3, 5))
    keep = torch.sign(errors - cutoff).clamp(min=0)  # <- cause
    kept = keep.detach().round().mean().item()
    return (features * keep).pow(2).mean(), cutoff


def fixed():
    torch.manual_seed(0)
    cutoff = nn.Parameter(torch.tensor(0.4))
    errors, features = torch.rand(3, 8), nn.Linear(5, 8)(torch.randn(3, 5))
    keep = torch.sigmoid(10 * (errors - cutoff))
    kept = keep.detach().round().mean().item()
    return (features * keep).pow(2).mean(), cutoff
