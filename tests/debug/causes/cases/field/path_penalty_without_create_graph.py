"""Regularise a generator by penalising the length of its gradient with respect to the latent."""

import torch
from torch import nn

CAUSE = "no-create-graph"


def case():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 10))
    z = torch.randn(4, 3, requires_grad=True)
    projected = (net(z) * torch.randn(4, 10)).sum()
    (slope,) = torch.autograd.grad(projected, z, retain_graph=True)  # <- cause
    lengths = slope.norm(dim=1)
    typical = lengths.mean().detach()
    return (lengths - typical).pow(2).mean(), net[0].weight


def fixed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 10))
    z = torch.randn(4, 3, requires_grad=True)
    projected = (net(z) * torch.randn(4, 10)).sum()
    (slope,) = torch.autograd.grad(projected, z, create_graph=True)
    lengths = slope.norm(dim=1)
    typical = lengths.mean().detach()
    return (lengths - typical).pow(2).mean(), net[0].weight
