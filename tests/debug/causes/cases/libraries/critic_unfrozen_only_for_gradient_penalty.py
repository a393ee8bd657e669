"""Regularise a generator step with the critic's gradient, while the trainer has the critic off."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "enabled-late"


def case():
    torch.manual_seed(0)
    generator = nn.Linear(3, 4)
    critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    critic.requires_grad_(False)
    loss = F.softplus(-critic(generator(torch.randn(5, 3)))).mean()
    critic.requires_grad_(True)  # <- cause
    return loss, critic[0].weight


def fixed():
    torch.manual_seed(0)
    generator = nn.Linear(3, 4)
    critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    critic.requires_grad_(False)
    critic.requires_grad_(True)
    loss = F.softplus(-critic(generator(torch.randn(5, 3)))).mean()
    return loss, critic[0].weight
