"""Never clear the gradients, so that each step applies the sum of all earlier ones again."""

# expect: stale-gradient
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    x = torch.randn(16, 4)
    loss = F.mse_loss(model(x), x[:, :1])
    if not BROKEN:
        optimizer.zero_grad()
    loss.backward()  # <- cause
    optimizer.step()  # <- cause
print(f"{loss.item():.4f}")
