"""A learned variance is not kept positive, and its root turns to NaN far into the run."""

# expect: non-finite
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def main():
    model = nn.Linear(8, 1)
    raw = nn.Parameter(torch.tensor(4.0))
    optimizer = torch.optim.Adam([*model.parameters(), raw], lr=0.02)
    for _ in range(400):
        x = torch.randn(16, 8)
        variance = raw if BROKEN else F.softplus(raw)
        error = F.mse_loss(model(x), x[:, :1]) / variance
        loss = error / 2 + variance.sqrt().log()  # <- cause
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.isnan().item())


main()
