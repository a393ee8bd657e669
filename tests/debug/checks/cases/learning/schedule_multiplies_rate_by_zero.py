"""A hand-made warm-up scales the current rate, not the first one, so it is zero from the first step on."""

# expect: no-update
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
before = model[0].weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    x = torch.randn(16, 4)
    for group in optimizer.param_groups:
        group["lr"] = (group["lr"] if BROKEN else 0.1) * min(1, step / 5)  # <- cause
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # <- cause
print("the weights moved:", not torch.equal(before, model[0].weight))
