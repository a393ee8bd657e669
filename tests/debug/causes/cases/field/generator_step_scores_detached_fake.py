"""Train a GAN generator right after the critic's step."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "detached"


def case():
    torch.manual_seed(0)
    maker, critic = nn.Linear(3, 10), nn.Linear(10, 1)
    real, fake = torch.randn(6, 10), maker(torch.randn(6, 3))
    critic_loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
    critic_loss.backward()
    verdict = critic(fake.detach())  # <- cause
    maker_loss = F.softplus(-verdict).mean()
    return maker_loss, maker.weight


def fixed():
    torch.manual_seed(0)
    maker, critic = nn.Linear(3, 10), nn.Linear(10, 1)
    real, fake = torch.randn(6, 10), maker(torch.randn(6, 3))
    critic_loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
    critic_loss.backward()
    verdict = critic(fake)
    maker_loss = F.softplus(-verdict).mean()
    return maker_loss, maker.weight
