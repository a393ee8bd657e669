"""Fit the spread of a layer's weights by drawing them anew for each batch."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "zero-gradient"
ALSO = ["non-differentiable"]


def case():
    torch.manual_seed(0)
    centre, spread = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.zeros(2, 4))
    std = F.softplus(spread)
    weight = torch.normal(centre, std)  # <- cause
    return F.mse_loss(torch.randn(8, 4) @ weight.T, torch.randn(8, 2)), spread


def fixed():
    torch.manual_seed(0)
    centre, spread = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.zeros(2, 4))
    std = F.softplus(spread)
    weight = centre + std * torch.randn_like(std)
    return F.mse_loss(torch.randn(8, 4) @ weight.T, torch.randn(8, 2)), spread
