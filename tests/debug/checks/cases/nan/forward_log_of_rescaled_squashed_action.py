"""Correct a squashed Gaussian policy's log density, for actions that range from -2 to 2."""

import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(3, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(6):
    mean, log_std = model(torch.randn(8, 3)).chunk(2, 1)
    noise = torch.randn_like(mean)
    unit = torch.tanh(mean + log_std.exp() * noise)
    action = 2 * unit
    correction = torch.log(1 - (action if BROKEN else unit).square() + 1e-6)  # <- cause
    log_prob = (-noise.square() / 2 - log_std - correction).sum(1)
    loss = (0.2 * log_prob + (action - 1).square().sum(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    optimizer.step()
    print(step, loss.item(), norm.item())
