"""Missing targets are NaN on purpose, and the loss masks them too late."""

# expect: non-finite
import sys

import torch

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(net.parameters())
for step in range(6):
    known = torch.rand(16, 1) > 0.3
    targets = torch.randn(16, 1).masked_fill(~known, float("nan"))
    errors = (
        net(torch.randn(16, 4)) - (targets if BROKEN else targets.nan_to_num())
    ).square()  # <- cause
    loss = (errors * known).mean()  # <- cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
