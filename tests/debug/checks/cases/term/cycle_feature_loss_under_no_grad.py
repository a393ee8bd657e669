"""Add a feature loss on the round trip, with grad mode off because the feature network is fixed."""

# expect: no-grad
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
there, back = nn.Linear(6, 6), nn.Linear(6, 6)
features = nn.Sequential(nn.Linear(6, 5), nn.Tanh()).requires_grad_(False)
optimizer = torch.optim.SGD([*there.parameters(), *back.parameters()], lr=0.1)
for step in range(6):
    x = torch.randn(8, 6)
    round_trip = back(there(x))
    task = F.l1_loss(round_trip, x)
    with torch.no_grad() if BROKEN else torch.enable_grad():  # <- cause
        extra = F.mse_loss(features(round_trip), features(x))  # <- cause
    loss = task + 0.5 * extra
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, task.item(), extra.item())
