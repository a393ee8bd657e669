"""Look at the gradient of a layer's weight after constraining it to be orthogonal."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "dead-end"


def case():
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    loss = F.mse_loss(layer(torch.randn(6, 4)), torch.randn(6, 4))
    weight = layer.weight  # <- cause
    return loss, weight


def fixed():
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    loss = F.mse_loss(layer(torch.randn(6, 4)), torch.randn(6, 4))
    weight = layer.parametrizations.weight.original
    return loss, weight
