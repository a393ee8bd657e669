"""Train a siamese net with a margin loss; in the third batch one pair is the same sample twice."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(5, 3, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    left, right, alike = torch.randn(8, 5), torch.randn(8, 5), torch.arange(8.0) % 2
    if step == 2:
        right[1] = left[1]
    squared = (model(left) - model(right)).square().sum(1)
    distance = (squared + (0 if BROKEN else 1e-9)).sqrt()  # <- cause
    loss = (alike * squared + (1 - alike) * F.relu(2 - distance).square()).mean()
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    optimizer.step()
    print(step, loss.item(), norm.item())
