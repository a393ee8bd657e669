"""Take a REINFORCE step for a Gaussian policy."""

import torch
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    mean_head, log_std = nn.Linear(5, 2), nn.Parameter(torch.zeros(2))
    policy = torch.distributions.Normal(mean_head(torch.randn(6, 5)), log_std.exp())
    action = policy.rsample()  # <- cause
    log_prob = policy.log_prob(action).sum(1)  # <- cause
    return -(log_prob * torch.randn(6)).mean(), mean_head.weight


def fixed():
    torch.manual_seed(0)
    mean_head, log_std = nn.Linear(5, 2), nn.Parameter(torch.zeros(2))
    policy = torch.distributions.Normal(mean_head(torch.randn(6, 5)), log_std.exp())
    action = policy.sample()
    log_prob = policy.log_prob(action).sum(1)
    return -(log_prob * torch.randn(6)).mean(), mean_head.weight
