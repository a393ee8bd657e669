"""Add a perceptual loss on features that a forward hook records from a frozen network."""

# expect: detached
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def record(module, args, output):
    recorded.append(output.detach() if BROKEN else output)  # <- cause


model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
judge = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2)).requires_grad_(False)
judge[1].register_forward_hook(record)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x, recorded = torch.randn(8, 8), []
    rebuilt = model(x)
    judge(rebuilt)
    judge(x)
    task, extra = F.l1_loss(rebuilt, x), F.mse_loss(*recorded)
    loss = task + 0.5 * extra
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, task.item(), extra.item())
