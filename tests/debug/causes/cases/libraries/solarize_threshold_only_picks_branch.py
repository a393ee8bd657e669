"""Learn the level above which an augmentation inverts pixels."""

import torch
from torch import nn

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)

    def solarize(image, level):
        level = level.view(-1, 1, 1, 1).expand_as(image)
        return torch.where(image < level, image, 1 - image)  # <- cause

    level, critic = nn.Parameter(torch.tensor([0.4, 0.6])), nn.Conv2d(3, 1, 3)
    return critic(solarize(torch.rand(2, 3, 6, 6), level)).square().mean(), level


def fixed():
    torch.manual_seed(0)

    def solarize(image, level):
        level = level.view(-1, 1, 1, 1).expand_as(image)
        return torch.lerp(image, 1 - image, torch.sigmoid(20 * (image - level)))

    level, critic = nn.Parameter(torch.tensor([0.4, 0.6])), nn.Conv2d(3, 1, 3)
    return critic(solarize(torch.rand(2, 3, 6, 6), level)).square().mean(), level
