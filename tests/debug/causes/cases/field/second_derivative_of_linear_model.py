"""Take the second derivative of a network with respect to its input for a PDE residual."""

import torch
from torch import nn

CAUSE = "dead-end"


def case():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 6), nn.Linear(6, 1))
    x = torch.linspace(0, 1, 7).unsqueeze(1).requires_grad_()
    u = net(x)
    curve = u.detach().numpy()
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return du, x


def fixed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
    x = torch.linspace(0, 1, 7).unsqueeze(1).requires_grad_()
    u = net(x)
    curve = u.detach().numpy()
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return du, x
