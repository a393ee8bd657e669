"""Train a classifier head in which a memory-saving dropout follows the ReLU."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
body, head = nn.Linear(6, 12), nn.Linear(12, 3)
activation, dropout = nn.ReLU(), nn.Dropout(0.3, inplace=BROKEN)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
for step in range(6):
    hidden = activation(body(torch.randn(8, 6)))  # <- victim
    hidden = dropout(hidden)  # <- cause
    loss = F.cross_entropy(head(hidden), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
