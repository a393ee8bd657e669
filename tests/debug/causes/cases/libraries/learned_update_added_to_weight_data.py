"""Meta-learn per-weight step sizes through one adaptation step."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "detached"


def case():
    torch.manual_seed(0)
    net, rates = nn.Linear(4, 3, bias=False), nn.Parameter(torch.full((3, 4), 0.1))
    x, y = torch.randn(2, 6, 4), torch.randint(3, (2, 6))
    support = F.cross_entropy(net(x[0]), y[0])
    (slope,) = torch.autograd.grad(support, net.weight)
    step = -rates * slope
    net.weight.data.add_(step)  # <- cause
    logits = net(x[1])
    return F.cross_entropy(logits, y[1]), rates


def fixed():
    torch.manual_seed(0)
    net, rates = nn.Linear(4, 3, bias=False), nn.Parameter(torch.full((3, 4), 0.1))
    x, y = torch.randn(2, 6, 4), torch.randint(3, (2, 6))
    support = F.cross_entropy(net(x[0]), y[0])
    (slope,) = torch.autograd.grad(support, net.weight)
    step = -rates * slope
    logits = F.linear(x[1], net.weight + step)
    return F.cross_entropy(logits, y[1]), rates
