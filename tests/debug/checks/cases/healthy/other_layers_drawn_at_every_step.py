"""Each step trains a path of three blocks drawn at random, so no two graphs in a row are alike."""

# options: --steps all
import random

import torch
from torch import nn

torch.manual_seed(0)
random.seed(0)
blocks = nn.ModuleList(nn.Linear(3, 3) for _ in range(16))
optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
x = torch.randn(4, 3)

for step in range(4000):
    h = x
    for block in random.sample(list(blocks), 3):
        h = block(h).tanh()
    loss = (h - x.tanh()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 1000 == 0:
        print(step, f"{loss.item():.4f}")
