"""Add the mean of each layer's load-balancing loss to the task loss."""

import torch
from torch import nn

CAUSE = "rewrapped"
ALSO = ("left-torch",)


def case():
    torch.manual_seed(0)
    gates = nn.ModuleList(nn.Linear(6, 4) for _ in range(3))
    head, x = nn.Linear(6, 1), torch.randn(10, 6)
    terms = [gate(x).softmax(-1).mean(0).pow(2).sum() for gate in gates]
    report = {i: term.item() for i, term in enumerate(terms)}
    balance = torch.tensor(terms).mean()  # <- cause
    loss = head(x).pow(2).mean() + 0.1 * balance
    return loss, gates[1].weight


def fixed():
    torch.manual_seed(0)
    gates = nn.ModuleList(nn.Linear(6, 4) for _ in range(3))
    head, x = nn.Linear(6, 1), torch.randn(10, 6)
    terms = [gate(x).softmax(-1).mean(0).pow(2).sum() for gate in gates]
    report = {i: term.item() for i, term in enumerate(terms)}
    balance = torch.stack(terms).mean()
    loss = head(x).pow(2).mean() + 0.1 * balance
    return loss, gates[1].weight
