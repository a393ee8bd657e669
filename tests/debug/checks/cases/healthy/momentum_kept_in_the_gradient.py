"""Decay .grad in place of clearing it, as optimizers that keep their momentum there do."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(16, 4)
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    for p in model.parameters():
        p.grad.mul_(0.5)
print(f"{loss.item():.4f}")
