"""Put one autocast around the whole loop, so that every forward pass uses the casts of the very first weights."""

# expect: replaced
# as: either
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
x = torch.randn(64, 8)
with torch.autocast("cpu", torch.bfloat16, cache_enabled=BROKEN):  # <- cause
    for step in range(1, 61):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x[:, :4].argmax(1))  # <- cause
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
