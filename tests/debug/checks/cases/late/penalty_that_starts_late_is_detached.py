"""A penalty is switched on at step 141, and is built from .data, so it never has an effect."""

# expect: detached
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(240):
    x = torch.randn(16, 8)
    loss = F.mse_loss(model(x), x[:, :1])
    if step >= 140:
        weight = model[0].weight.data if BROKEN else model[0].weight  # <- cause
        loss = loss + 0.05 * weight.abs().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(round(model[0].weight.abs().sum().item()))
