"""Train with a Dice loss on thresholded predictions, after silencing the error it raised."""

import torch
from torch import nn

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)
    net = nn.Conv2d(1, 1, 3, padding=1)
    truth = (torch.rand(2, 1, 6, 6) > 0.5).float()
    chance = net(torch.randn(2, 1, 6, 6)).sigmoid()
    hard = (chance > 0.5).float()  # <- cause
    guess = hard.clone().detach().requires_grad_(True)
    loss = 1 - (2 * (guess * truth).sum() + 1) / (guess.sum() + truth.sum() + 1)
    shown = loss.item()
    return loss, net.weight


def fixed():
    torch.manual_seed(0)
    net = nn.Conv2d(1, 1, 3, padding=1)
    truth = (torch.rand(2, 1, 6, 6) > 0.5).float()
    chance = net(torch.randn(2, 1, 6, 6)).sigmoid()
    guess = chance
    loss = 1 - (2 * (guess * truth).sum() + 1) / (guess.sum() + truth.sum() + 1)
    shown = loss.item()
    return loss, net.weight
