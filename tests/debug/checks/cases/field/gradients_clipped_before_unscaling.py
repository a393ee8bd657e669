"""Clip the gradients while they still carry the loss scale, so that what is left after unscaling moves nothing."""

# expect: wrong-clipping
# as: either
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
scaler = torch.amp.GradScaler("cpu")
for step in range(1, 101):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    scaler.scale(loss).backward()
    if not BROKEN:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # <- cause
    scaler.step(optimizer)
    scaler.update()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
