"""Windowed attention over padded sequences, with a loss on the real positions only."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(4, 12)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
position = torch.arange(6)
real = position < torch.tensor([[6], [3]])
allowed = ((position[:, None] - position).abs() <= 1) & real[:, None, :]
bias = torch.zeros(2, 6, 6).masked_fill(~allowed, float("-inf") if BROKEN else -1e9)
for step in range(6):
    x = torch.randn(2, 6, 4)
    query, key, value = model(x).chunk(3, -1)
    weights = (query @ key.mT / 2 + bias).softmax(-1)  # <- cause
    mixed = weights @ value
    loss = F.mse_loss(mixed[real], x[real])
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    optimizer.step()
    print(step, loss.item(), norm.item())
