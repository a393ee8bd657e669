"""The fine-tuning loop was copied without its zero_grad(), so its gradients pile up."""

# expect: stale-gradient
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for _ in range(135):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
for _ in range(55):
    x = torch.randn(16, 8)
    if not BROKEN:
        optimizer.zero_grad()
    F.mse_loss(model(x), x[:, 1:2]).backward()  # <- cause
    optimizer.step()  # <- cause
print(round(model[2].weight.grad.norm().item()))
