"""Take the schedule for a wrapper of the optimizer, and step only the schedule."""

# expect: not-in-optimizer no-update
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50)
x = torch.randn(64, 4)
for step in range(1, 101):
    loss = F.mse_loss(model(x), x[:, :1].abs())
    optimizer.zero_grad()
    loss.backward()
    if not BROKEN:
        optimizer.step()
    schedule.step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
