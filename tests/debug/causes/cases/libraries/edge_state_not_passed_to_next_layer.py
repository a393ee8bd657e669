"""Classify links between text boxes with graph layers that each refine the edge state."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "dead-end"


def case():
    torch.manual_seed(0)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.refine = nn.Linear(4, 1), nn.Linear(4, 4)

        def forward(self, nodes, edges):
            pairs = edges + nodes[:, None] * nodes[None]
            nodes = nodes + (self.gate(pairs).softmax(1) * pairs).sum(1)
            return nodes, self.refine(pairs).tanh()  # <- cause

    layers, head = nn.ModuleList([Layer(), Layer()]), nn.Linear(4, 2)
    nodes, edges = torch.randn(5, 4), torch.randn(5, 5, 4)
    for layer in layers:
        nodes, links = layer(nodes, edges)  # <- cause
    logits = head(links).flatten(0, 1)
    return F.cross_entropy(logits, torch.randint(2, (25,))), layers[0].refine.weight


def fixed():
    torch.manual_seed(0)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.refine = nn.Linear(4, 1), nn.Linear(4, 4)

        def forward(self, nodes, edges):
            pairs = edges + nodes[:, None] * nodes[None]
            nodes = nodes + (self.gate(pairs).softmax(1) * pairs).sum(1)
            return nodes, self.refine(pairs).tanh()

    layers, head = nn.ModuleList([Layer(), Layer()]), nn.Linear(4, 2)
    nodes, edges = torch.randn(5, 4), torch.randn(5, 5, 4)
    for layer in layers:
        nodes, edges = layer(nodes, edges)
    logits = head(edges).flatten(0, 1)
    return F.cross_entropy(logits, torch.randint(2, (25,))), layers[0].refine.weight
