"""Attend under a causal mask, and write in place where nothing is saved."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 12)
future = torch.ones(8, 8, dtype=torch.bool).triu(1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(8, 4)
    query, key, value = model(x).chunk(3, 1)
    scores = query @ key.T
    scores.masked_fill_(future, float("-inf"))
    mixed = scores.softmax(1) @ value
    mixed += x
    loss = mixed.relu_().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
