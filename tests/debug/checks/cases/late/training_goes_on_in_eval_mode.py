"""Validate in the middle of the run and never go back to train mode, so that dropout and batch norm stay off."""

# expect: left-in-eval
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def batch(size):
    x = torch.randn(size, 8)
    return x, x[:, :3].argmax(1)


def validate():
    model.eval()  # <- cause
    x, y = batch(256)
    with torch.no_grad():
        return (model(x).argmax(1) == y).float().mean().item()


model.train()
for step in range(1, 201):
    x, y = batch(32)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    if step % 40 == 0:
        print(f"step {step}: accuracy {validate():.2f}")
        if not BROKEN:
            model.train()
print(f"batch norm has seen {model[1].num_batches_tracked.item()} of 200 batches")
