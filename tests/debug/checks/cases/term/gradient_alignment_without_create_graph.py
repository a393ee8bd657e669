"""Add a penalty on how far the gradients of two domains differ."""

# expect: no-create-graph
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
weights = list(model.parameters())
optimizer = torch.optim.SGD(weights, lr=0.1)
for step in range(6):
    risks, slopes = [], []
    for shift in (0.0, 1.0):
        risk = F.cross_entropy(model(torch.randn(8, 4) + shift), torch.randint(2, (8,)))
        options = {"retain_graph": True, "create_graph": not BROKEN}
        slope = torch.autograd.grad(risk, weights, **options)  # <- cause
        risks.append(risk)
        slopes.append(slope)
    task = sum(risks) / 2
    extra = sum((a - b).square().sum() for a, b in zip(*slopes))
    loss = task + 0.5 * extra
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, task.item(), extra.item())
