"""Get the input Jacobian of a recurrent network that stores its state on the module."""

import torch
from torch import nn

CAUSE = "rewrapped"


def case():
    net = nn.ModuleDict({"feed": nn.Linear(3, 5), "loop": nn.Linear(5, 5), "read": nn.Linear(5, 2)})
    net.state = nn.Parameter(torch.zeros(4, 5))
    probe = torch.rand(4, 3, requires_grad=True)
    for _ in range(3):
        net.state = nn.Parameter(torch.tanh(net.feed(probe) + net.loop(net.state)))  # <- cause
    return net.read(net.state), probe


def fixed():
    net = nn.ModuleDict({"feed": nn.Linear(3, 5), "loop": nn.Linear(5, 5), "read": nn.Linear(5, 2)})
    state = torch.zeros(4, 5)
    probe = torch.rand(4, 3, requires_grad=True)
    for _ in range(3):
        state = torch.tanh(net.feed(probe) + net.loop(state))
    return net.read(state), probe
