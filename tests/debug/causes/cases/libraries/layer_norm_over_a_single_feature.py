"""Build a regressor from blocks that all end in a layer norm, the last one of width one."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh())
    last = nn.Linear(6, 1)
    norm = nn.LayerNorm(1)  # <- cause
    prediction = norm(last(first(torch.randn(8, 4))))  # <- cause
    return F.mse_loss(prediction, torch.randn(8, 1)), first[0].weight


def fixed():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh())
    last = nn.Linear(6, 1)
    norm = nn.Identity()
    prediction = norm(last(first(torch.randn(8, 4))))
    return F.mse_loss(prediction, torch.randn(8, 1)), first[0].weight
