"""Keep each step's results in a list, to sum them up when the epoch ends."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def training_step(x):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"loss": loss if BROKEN else loss.detach(), "size": len(x)}  # <- cause


model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
results = []
for step in range(40):
    results.append(training_step(torch.randn(16, 8)))  # <- cause
print("mean loss", torch.stack([r["loss"] for r in results]).mean().item())
