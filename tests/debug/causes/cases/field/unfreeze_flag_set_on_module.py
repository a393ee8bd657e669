"""Unfreeze the last block of a frozen network."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "frozen"


def case():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 4))
    for weight in net.parameters():
        weight.requires_grad = False  # <- cause
    net[2].requires_grad = True
    loss = F.mse_loss(net(torch.randn(3, 7)), torch.zeros(3, 4))
    history = [loss.item()]
    return loss, net[2].weight


def fixed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 4))
    for weight in net.parameters():
        weight.requires_grad = False
    net[2].requires_grad_(True)
    loss = F.mse_loss(net(torch.randn(3, 7)), torch.zeros(3, 4))
    history = [loss.item()]
    return loss, net[2].weight
