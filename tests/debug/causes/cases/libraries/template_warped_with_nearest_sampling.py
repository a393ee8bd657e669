"""Regress the warp that lays a template over a picture."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    regressor, template = nn.Linear(8, 6), torch.rand(2, 1, 8, 8)
    theta = torch.eye(2, 3) + 0.1 * regressor(torch.randn(2, 8)).view(2, 2, 3)
    grid = F.affine_grid(theta, [2, 1, 8, 8], align_corners=False)
    warped = F.grid_sample(template, grid, mode="nearest", align_corners=False)  # <- cause
    return F.mse_loss(warped, torch.rand(2, 1, 8, 8)), regressor.weight


def fixed():
    torch.manual_seed(0)
    regressor, template = nn.Linear(8, 6), torch.rand(2, 1, 8, 8)
    theta = torch.eye(2, 3) + 0.1 * regressor(torch.randn(2, 8)).view(2, 2, 3)
    grid = F.affine_grid(theta, [2, 1, 8, 8], align_corners=False)
    warped = F.grid_sample(template, grid, mode="bilinear", align_corners=False)
    return F.mse_loss(warped, torch.rand(2, 1, 8, 8)), regressor.weight
