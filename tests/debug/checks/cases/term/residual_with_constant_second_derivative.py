"""Fit the heat equation with a network."""

# expect: no-create-graph
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    points = torch.rand(16, 2, requires_grad=True)
    [first] = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    slope = first[:, 0].sum()
    options = {"retain_graph": True, "create_graph": not BROKEN}
    [second] = torch.autograd.grad(slope, points, **options)  # <- cause
    residual = (first[:, 1] - 0.1 * second[:, 0]).square().mean()
    boundary = (model(torch.zeros(1, 2)) - 1).square().mean()
    optimizer.zero_grad()
    (residual + boundary).backward()
    optimizer.step()
