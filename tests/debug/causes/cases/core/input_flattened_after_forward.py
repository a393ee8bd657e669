"""Flatten a sample and its output before asking for the gradient between them."""

import torch
from torch import nn

CAUSE = "derived-input"


def case():
    layer = nn.Linear(4, 7)
    sample = torch.rand(1, 4, requires_grad=True)
    result = layer(sample)
    sample = sample.flatten()  # <- cause
    return result.flatten(), sample


def fixed():
    layer = nn.Linear(4, 7)
    sample = torch.rand(1, 4, requires_grad=True).flatten()
    return layer(sample), sample
