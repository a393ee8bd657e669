"""Regress on a bootstrapped target, and subtract a baseline."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 1)])
actor, value = model
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(8, 4)
    with torch.no_grad():
        target = x[:, :1] + 0.9 * value(x.flip(0))
    policy = torch.distributions.Categorical(logits=actor(x))
    advantage = (target - value(x)).detach()[:, 0]
    loss = -(policy.log_prob(policy.sample()) * advantage).mean() + 0.0 * policy.entropy().mean()
    loss = loss + (value(x) - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
