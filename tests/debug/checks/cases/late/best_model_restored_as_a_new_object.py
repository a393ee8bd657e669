"""Early stopping goes back to a copy of the best model, and the optimizer keeps the old one."""

# expect: not-in-optimizer replaced
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(300):
    if step == 100:
        best = copy.deepcopy(model)
        start = best[0].weight.clone()
    if step == 170 and BROKEN:
        model = best
    elif step == 170:
        model.load_state_dict(best.state_dict())
    x = torch.randn(16, 8)
    model.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
print(torch.equal(start, model[0].weight))
