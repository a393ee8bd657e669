"""A forecaster's metric swaps an infinite Poisson loss for a large constant, and backward then has no graph."""

# expect: non-finite
import sys
import warnings

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class PoissonMetric:
    def __call__(self, log_rate, counts):
        total = (log_rate.exp() - counts * log_rate).sum()  # <- cause
        if not torch.isfinite(total):
            warnings.warn("the loss is not finite; using a large number")
            total = torch.tensor(1e9)  # <- cause
        return total / counts.numel()


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, past):
        level = past.mean(1, keepdim=True)
        shape = self.stack(past / level)
        return shape * level if BROKEN else shape + level.log()


model, metric = Forecaster(), PoissonMetric()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(5):
    sales = torch.poisson(torch.full((4, 11), 900.0))
    loss = metric(model(sales[:, :8]), sales[:, 8:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, f"train_loss {loss.item():.2f}")
