"""In each layer, refine the first token of a sequence and write it back."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
embed, head = nn.Linear(3, 6), nn.Linear(6, 2)
norms = nn.ModuleList(nn.LayerNorm(6) for _ in range(2))
mixers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
optimizer = torch.optim.SGD(nn.ModuleList([embed, norms, mixers, head]).parameters(), lr=0.1)
for step in range(6):
    tokens = embed(torch.randn(4, 5, 3))
    for norm, mixer in zip(norms, mixers):
        first = tokens[:, 0] if BROKEN else tokens[:, 0].clone()
        normed = norm(first)  # <- victim
        tokens[:, 0] = first + mixer(normed)  # <- cause
    loss = F.cross_entropy(head(tokens.mean(1)), torch.randint(2, (4,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
