"""One batch of corrupt targets drives the last ReLU below zero, and nothing learns again."""

# expect: zero-gradient
# as: either
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1))
nn.init.ones_(model[2].bias)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(300):
    x = torch.randn(16, 8)
    target = torch.full((16, 1), -999.0) if BROKEN and step == 140 else x[:, :1].abs()
    prediction = model(x).relu()  # <- cause
    optimizer.zero_grad()
    F.mse_loss(prediction, target).backward()
    optimizer.step()
print(all(not p.grad.any() for p in model.parameters()))
