"""With weights in bfloat16, the norm's updates are below half a unit in the last place, and it never moves."""

# expect: no-update
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
dtype = torch.bfloat16 if BROKEN else torch.float32  # <- cause
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to(dtype)  # <- cause
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(30):
    x = torch.randn(16, 4)
    x = x.to(dtype)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # <- cause
print("the norm moved:", bool((model[1].weight != 1).any()))
