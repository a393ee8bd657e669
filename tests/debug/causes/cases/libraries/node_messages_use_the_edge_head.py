"""Train a graph encoder that has one head for nodes and one of the same shape for edges."""

import torch
from torch import nn

CAUSE = "unused"


def case():
    torch.manual_seed(0)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.for_nodes, self.for_edges = nn.Linear(12, 4), nn.Linear(12, 4)

        def forward(self, nodes, edges, source, target):
            joined = torch.cat([nodes[source], nodes[target], edges], 1)
            nodes = nodes.index_add(0, target, self.for_edges(joined))
            joined = torch.cat([nodes[source], nodes[target], edges], 1)
            return nodes, edges + self.for_edges(joined)

    model = Encoder()
    nodes, edges = model(torch.randn(5, 4), torch.randn(9, 4), *torch.randint(5, (2, 9)))
    return nodes.square().mean() + edges.square().mean(), model.for_nodes.weight


def fixed():
    torch.manual_seed(0)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.for_nodes, self.for_edges = nn.Linear(12, 4), nn.Linear(12, 4)

        def forward(self, nodes, edges, source, target):
            joined = torch.cat([nodes[source], nodes[target], edges], 1)
            nodes = nodes.index_add(0, target, self.for_nodes(joined))
            joined = torch.cat([nodes[source], nodes[target], edges], 1)
            return nodes, edges + self.for_edges(joined)

    model = Encoder()
    nodes, edges = model(torch.randn(5, 4), torch.randn(9, 4), *torch.randint(5, (2, 9)))
    return nodes.square().mean() + edges.square().mean(), model.for_nodes.weight
