"""Learned edge weights are read back from a sparse matrix with _values()."""

# expect: non-differentiable detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
scorer, layer = net = nn.ModuleList([nn.Linear(3, 1), nn.Linear(4, 2)])
optimizer = torch.optim.Adam(net.parameters())
edges = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
for step in range(6):
    graph = torch.sparse_coo_tensor(
        edges, scorer(torch.randn(4, 3)).sigmoid()[:, 0], (4, 4)
    ).coalesce()
    source, target = graph._indices()
    strength = graph._values() if BROKEN else graph.values()  # <- cause
    sent = layer(torch.randn(4, 4))[source] * strength[:, None]
    optimizer.zero_grad()
    torch.zeros(4, 2).index_add(0, target, sent).square().mean().backward()
    optimizer.step()
