"""Train with a focal loss of gamma 0.5, until the model is so sure that 1 - p is zero."""

# options: --steps all
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
x = torch.randn(32, 2) * 8
labels = (x[:, :1] > 0).float()
for step in range(20):
    logits = model(x)
    right = torch.where(labels == 1, logits, -logits).sigmoid()
    weight = (1 - right + (0 if BROKEN else 1e-8)) ** 0.5  # <- cause
    loss = (weight * F.binary_cross_entropy_with_logits(logits, labels, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    optimizer.step()
    print(step, loss.item(), norm.item())
