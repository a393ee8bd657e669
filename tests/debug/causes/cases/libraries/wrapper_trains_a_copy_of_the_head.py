"""Check the gradient of a classifier head after a fine-tuning wrapper has taken it over."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "replaced"


def case():
    torch.manual_seed(0)

    class Saved(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.original = module
            self.trained = copy.deepcopy(module)  # <- cause

        def forward(self, x):
            return self.trained(x)  # <- cause

    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model[2] = Saved(model[2])  # <- cause
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(2, (5,)))
    return loss, model[2].original.weight


def fixed():
    torch.manual_seed(0)

    class Saved(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.original = module
            self.trained = copy.deepcopy(module)

        def forward(self, x):
            return self.trained(x)

    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model[2] = Saved(model[2])
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(2, (5,)))
    return loss, model[2].trained.weight
