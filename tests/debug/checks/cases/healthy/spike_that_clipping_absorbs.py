"""One batch gives a gradient a million times the usual one. It is clipped, and training goes on."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(300):
    x = torch.randn(16, 8)
    loss = F.mse_loss(model(x), x[:, :1] * (1e6 if step == 170 else 1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(loss.item() < 0.1)
