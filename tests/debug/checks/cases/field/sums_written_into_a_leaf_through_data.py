"""Rows are summed into zeros that require grad, through .data; taking .data away alone makes the write raise."""

# expect: detached
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def pool(rows, groups, count):
    totals = torch.zeros(count, rows.shape[1], requires_grad=BROKEN)  # <- cause
    for row, group in zip(rows, groups):
        if BROKEN:
            totals[group].data += row  # <- cause
        else:
            totals[group] += row
    return totals


model = nn.ModuleDict({"edges": nn.Linear(4, 3), "head": nn.Linear(3, 1)})
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in range(6):
    x = torch.randn(6, 4)
    pooled = pool(model["edges"](x), [0, 0, 1, 1, 2, 2], 3)
    loss = F.mse_loss(model["head"](pooled), x.view(3, 8).sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f} {model['edges'].weight.grad is not None}")
