"""Initialise the weights of a classifier that is written without nn.Module."""

import torch
import torch.nn.functional as F

CAUSE = "non-leaf"


def case():
    torch.manual_seed(0)
    weights = torch.randn(16, 3, requires_grad=True) / 16**0.5  # <- cause
    bias = torch.zeros(3, requires_grad=True)
    logits = torch.randn(8, 16) @ weights + bias
    return F.cross_entropy(logits, torch.randint(3, (8,))), weights


def fixed():
    torch.manual_seed(0)
    weights = (torch.randn(16, 3) / 16**0.5).requires_grad_()
    bias = torch.zeros(3, requires_grad=True)
    logits = torch.randn(8, 16) @ weights + bias
    return F.cross_entropy(logits, torch.randint(3, (8,))), weights
