"""Add up the batch losses, to print their mean at the end."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
total = 0.0
for step in range(40):
    x = torch.randn(16, 8)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss if BROKEN else loss.item()  # <- cause
print(f"mean loss {total / 40:.4f}")
