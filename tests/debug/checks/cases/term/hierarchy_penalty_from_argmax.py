"""Add a penalty for a fine class that does not belong to the predicted coarse class."""

# expect: non-differentiable
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 6))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
parent = torch.tensor([0, 0, 1, 1])
for step in range(6):
    labels = torch.randint(4, (16,))
    coarse, fine = model(torch.randn(16, 5)).split([2, 4], 1)
    task = F.cross_entropy(coarse, parent[labels]) + F.cross_entropy(fine, labels)
    if BROKEN:
        agree = (coarse.argmax(1) == parent[fine.argmax(1)]).float()  # <- cause
    else:
        agree = (coarse.softmax(1)[:, parent] * fine.softmax(1)).sum(1)
    extra = (1 - agree).mean()
    loss = task + 0.8 * extra
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, task.item(), extra.item())
