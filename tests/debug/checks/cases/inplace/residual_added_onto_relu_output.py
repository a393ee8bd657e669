"""Train a residual block whose branch ends in a ReLU."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        out = F.relu(self.conv(x))  # <- victim
        if BROKEN:
            out += x  # <- cause
        else:
            out = out + x
        return out


model = nn.Sequential(nn.Conv1d(1, 4, 1), Block(), nn.Flatten(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    loss = F.cross_entropy(model(torch.randn(5, 1, 8)), torch.randint(2, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
