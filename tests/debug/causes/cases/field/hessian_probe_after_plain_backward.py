"""Estimate curvature from the .grad fields, as a second-order optimizer does."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "no-create-graph"


def case():
    torch.manual_seed(0)
    net = nn.Linear(5, 3)
    loss = F.cross_entropy(net(torch.randn(8, 5)), torch.randint(0, 3, (8,)))
    shown = loss.item()
    loss.backward()  # <- cause
    probe = torch.randn_like(net.weight).sign()
    return (net.weight.grad * probe).sum(), net.weight


def fixed():
    torch.manual_seed(0)
    net = nn.Linear(5, 3)
    loss = F.cross_entropy(net(torch.randn(8, 5)), torch.randint(0, 3, (8,)))
    shown = loss.item()
    loss.backward(create_graph=True)
    probe = torch.randn_like(net.weight).sign()
    return (net.weight.grad * probe).sum(), net.weight
