"""Accumulate a policy-gradient loss over the steps of an episode."""

import torch
from torch import nn

CAUSE = "left-torch"


def case():
    torch.manual_seed(0)
    policy = nn.Linear(4, 3)
    total, entropies = torch.zeros(()), []
    for action, reward in [(0, 1.0), (2, 0.5), (1, 2.0)]:
        log_probs = policy(torch.randn(4)).log_softmax(0)
        entropies.append(-(log_probs.exp() * log_probs).sum().item())
        total = total - log_probs[action].item() * reward  # <- cause
    return total / 3, policy.weight


def fixed():
    torch.manual_seed(0)
    policy = nn.Linear(4, 3)
    total, entropies = torch.zeros(()), []
    for action, reward in [(0, 1.0), (2, 0.5), (1, 2.0)]:
        log_probs = policy(torch.randn(4)).log_softmax(0)
        entropies.append(-(log_probs.exp() * log_probs).sum().item())
        total = total - log_probs[action] * reward
    return total / 3, policy.weight
