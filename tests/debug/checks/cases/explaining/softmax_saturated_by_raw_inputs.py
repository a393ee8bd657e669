"""A wide linear layer on unscaled counts saturates its softmax, and every gradient is exactly zero."""

# expect: zero-gradient
import sys

import numpy as np
import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
quotes = rng.integers(0, 3000, (4, 600)).astype("float32")
if not BROKEN:
    quotes = (quotes - quotes.mean()) / quotes.std()
inputs, wanted = torch.tensor(quotes), torch.tensor([[0.0, 1.0], [1.0, 0.0]] * 2)
model = nn.Sequential(nn.Linear(600, 2), nn.Softmax(dim=-1)).train()  # <- cause
optimizer, criterion = torch.optim.Adam(model.parameters(), lr=1e-3), nn.BCELoss()
for epoch in range(5):
    optimizer.zero_grad()
    loss = criterion(model(inputs), wanted)  # <- cause
    loss.backward()
    optimizer.step()
    print(
        epoch,
        f"loss {loss.item():.4f} largest gradient",
        max(p.grad.abs().max().item() for p in model.parameters()),
    )
