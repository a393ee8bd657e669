"""Differentiate a small formula after switching on every flag the error message named."""

import torch

CAUSE = "enabled-late"


def case():
    torch.manual_seed(0)
    rate, dose = torch.rand(4) + 0.5, torch.rand(4) + 0.5
    response = (dose * torch.exp(-rate)).sum()
    shown = float(response.detach())
    response.requires_grad = True
    rate.requires_grad = True  # <- cause
    return response, rate


def fixed():
    torch.manual_seed(0)
    rate, dose = torch.rand(4) + 0.5, torch.rand(4) + 0.5
    rate.requires_grad = True
    response = (dose * torch.exp(-rate)).sum()
    shown = float(response.detach())
    return response, rate
