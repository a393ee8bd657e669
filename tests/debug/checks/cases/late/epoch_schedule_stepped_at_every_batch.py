"""A schedule of 40 epochs is stepped for each batch, so the rate is zero for nine tenths of the run."""

# expect: no-update
# as: either
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: max(0.0, 1 - epoch / 40))
for epoch in range(40):
    for _ in range(10):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()  # <- cause
        if BROKEN:
            schedule.step()  # <- cause
    if not BROKEN:
        schedule.step()
    if epoch == 10:
        middle = model[0].weight.clone()
print(torch.equal(middle, model[0].weight))
