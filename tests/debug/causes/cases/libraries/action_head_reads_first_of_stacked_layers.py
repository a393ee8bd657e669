"""Predict a chunk of robot actions from a decoder that returns every layer's state."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    layers, head = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 2)

    def decode(state):
        states = []
        for layer in layers:
            state = state + layer(state).tanh()
            states.append(state)
        return torch.stack(states)

    decoded = decode(torch.randn(2, 5, 6))
    actions = head(decoded[0])  # <- cause
    return F.l1_loss(actions, torch.randn(2, 5, 2)), layers[2].weight


def fixed():
    torch.manual_seed(0)
    layers, head = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 2)

    def decode(state):
        states = []
        for layer in layers:
            state = state + layer(state).tanh()
            states.append(state)
        return torch.stack(states)

    decoded = decode(torch.randn(2, 5, 6))
    actions = head(decoded[-1])
    return F.l1_loss(actions, torch.randn(2, 5, 2)), layers[2].weight
