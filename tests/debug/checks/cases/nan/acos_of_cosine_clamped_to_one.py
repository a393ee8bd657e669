"""Minimise the angle to a target direction, from the identity; one target equals its input."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(3, 3, bias=False)
nn.init.eye_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    source = F.normalize(torch.randn(8, 3), dim=1)
    target = F.normalize(source + 0.3 * torch.randn(8, 3), dim=1)
    source[0] = target[0] = torch.tensor([0.0, 0.0, 1.0])
    limit = 1.0 if BROKEN else 1 - 1e-6
    cosine = (F.normalize(model(source), dim=1) * target).sum(1).clamp(-limit, limit)
    angle = torch.acos(cosine)  # <- cause
    loss = angle.mean()
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    optimizer.step()
    print(step, loss.item(), norm.item())
