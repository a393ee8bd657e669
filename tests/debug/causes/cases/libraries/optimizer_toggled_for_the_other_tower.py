"""Step two towers at different intervals while a trainer toggles their parameters."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "frozen"


def case():
    torch.manual_seed(0)
    towers = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    groups = [list(tower.parameters()) for tower in towers]

    def toggle(index):
        for number, group in enumerate(groups):
            for parameter in group:
                parameter.requires_grad_(number == index)  # <- cause

    due = 1
    toggle(0)  # <- cause
    left, right = (tower(torch.randn(5, 4)) for tower in towers)
    return F.cross_entropy(left @ right.T, torch.arange(5)), towers[due].weight


def fixed():
    torch.manual_seed(0)
    towers = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    groups = [list(tower.parameters()) for tower in towers]

    def toggle(index):
        for number, group in enumerate(groups):
            for parameter in group:
                parameter.requires_grad_(number == index)

    due = 1
    toggle(due)
    left, right = (tower(torch.randn(5, 4)) for tower in towers)
    return F.cross_entropy(left @ right.T, torch.arange(5)), towers[due].weight
