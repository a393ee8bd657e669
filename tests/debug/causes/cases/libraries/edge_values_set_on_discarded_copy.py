"""Learn edge weights on a sparse adjacency whose setter returns a new object."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "dead-end"


def case():
    torch.manual_seed(0)

    class Adjacency:
        def __init__(self, index, values):
            self.index, self.values = index, values

        def with_values(self, values):
            return Adjacency(self.index, values)

        def spread(self, x):
            messages = x[self.index[0]] * self.values[:, None]
            return torch.zeros_like(x).index_add(0, self.index[1], messages)

    graph = Adjacency(torch.randint(6, (2, 12)), torch.ones(12))
    strength, layer = nn.Parameter(torch.randn(12)), nn.Linear(4, 3)
    graph.with_values(strength.sigmoid())  # <- cause
    scores = graph.spread(layer(torch.randn(6, 4)))
    return F.cross_entropy(scores, torch.randint(3, (6,))), strength


def fixed():
    torch.manual_seed(0)

    class Adjacency:
        def __init__(self, index, values):
            self.index, self.values = index, values

        def with_values(self, values):
            return Adjacency(self.index, values)

        def spread(self, x):
            messages = x[self.index[0]] * self.values[:, None]
            return torch.zeros_like(x).index_add(0, self.index[1], messages)

    graph = Adjacency(torch.randint(6, (2, 12)), torch.ones(12))
    strength, layer = nn.Parameter(torch.randn(12)), nn.Linear(4, 3)
    graph = graph.with_values(strength.sigmoid())
    scores = graph.spread(layer(torch.randn(6, 4)))
    return F.cross_entropy(scores, torch.randint(3, (6,))), strength
