"""The backbone is unfrozen at epoch 6, and the optimizer still holds only the head."""

# expect: not-in-optimizer
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
start = model[0].weight.clone()
for epoch in range(10):
    if epoch == 6:
        model[0].requires_grad_(True)
        if not BROKEN:
            optimizer.add_param_group({"params": model[0].parameters()})
    for _ in range(25):
        x = torch.randn(16, 8)
        model.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
print(torch.equal(start, model[0].weight))
