"""Box targets come from NumPy as float64; the forward pass accepts them and backward does not."""

# raises: Found dtype
# expect: autograd-error
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)


def encode(corners, size):
    offsets = torch.from_numpy(corners / size)  # <- cause
    return offsets if BROKEN else offsets.float()


class BoxLoss(nn.Module):
    def forward(self, out, offsets, labels):
        positive = labels > 0
        where = F.huber_loss(out[positive, :4], offsets[positive], reduction="sum")  # <- cause
        return where / positive.sum(), F.cross_entropy(out[:, 4:], labels)


net, criterion = (
    nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 7)),
    BoxLoss(),
)
optimizer = torch.optim.SGD(net.parameters(), 1e-2, momentum=0.9)
for iteration in range(5):
    offsets, labels = encode(rng.integers(0, 6, (6, 4)), 6), torch.tensor([0, 1, 2, 1, 0, 2])
    where, what = criterion(net(torch.randn(6, 3, 6, 6)), offsets, labels)
    optimizer.zero_grad()
    (where + what).backward()
    optimizer.step()
    print(iteration, f"box {where.item():.4f} class {what.item():.4f}")
