"""Keep a federated client's weights near the server's with a proximal penalty."""

import torch
from torch import nn

CAUSE = "detached"


def case():
    torch.manual_seed(0)
    client, server = nn.Linear(6, 2), nn.Linear(6, 2)
    penalty = torch.zeros(())
    for mine, theirs in zip(client.parameters(), server.parameters()):
        anchor = theirs.detach()
        size = mine.detach().norm().item()
        gap = mine.data - anchor  # <- cause
        penalty = penalty + 0.05 * gap.pow(2).sum()
    return penalty, client.weight


def fixed():
    torch.manual_seed(0)
    client, server = nn.Linear(6, 2), nn.Linear(6, 2)
    penalty = torch.zeros(())
    for mine, theirs in zip(client.parameters(), server.parameters()):
        anchor = theirs.detach()
        size = mine.detach().norm().item()
        gap = mine - anchor
        penalty = penalty + 0.05 * gap.pow(2).sum()
    return penalty, client.weight
