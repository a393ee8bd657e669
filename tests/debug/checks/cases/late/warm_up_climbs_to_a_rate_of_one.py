"""Warm up to a rate of 1 instead of the base rate, so that a run which starts well blows up on the way."""

# expect: exploding-gradient zero-gradient
# as: either
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
RATE, WARM_UP = 1e-2, 2000
torch.manual_seed(0)
field = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(field.parameters(), lr=RATE, eps=1e-15)
peak = 1.0 if BROKEN else RATE
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: peak / RATE * min(1, (step + 1) / WARM_UP)
)
for step in range(1, 601):
    points = torch.randn(64, 3)
    optimizer.zero_grad()
    density = field(points).exp()
    loss = F.mse_loss(density, (2 - points.square().sum(1, keepdim=True)).exp())
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 50 == 0:
        norm = nn.utils.get_total_norm([p.grad for p in field.parameters()])
        print(f"step {step}: loss {loss.item():.3g}, gradient norm {norm:.3g}")
