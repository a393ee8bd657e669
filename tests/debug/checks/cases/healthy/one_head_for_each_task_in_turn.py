"""Continual learning: each task has its own head, and the earlier heads are no longer called."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk, heads = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.ModuleList()
optimizer = torch.optim.Adam(trunk.parameters(), lr=0.01)
for task in range(3):
    heads.append(nn.Linear(8, 1))
    optimizer.add_param_group({"params": heads[task].parameters()})
    for _ in range(100):
        x = torch.randn(16, 8)
        loss = F.mse_loss(heads[task](trunk(x)), x[:, task, None])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item() < 0.1)
