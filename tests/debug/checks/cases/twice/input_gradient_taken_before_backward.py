"""Take a loss's input gradient for an attack, and then train on clean plus adversarial loss."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x, labels = torch.randn(8, 4, requires_grad=True), torch.randint(3, (8,))
    clean = F.cross_entropy(model(x), labels)  # <- cause  # <- victim
    [slope] = torch.autograd.grad(clean, x, retain_graph=not BROKEN)  # <- freed
    attacked = x.detach() + 0.1 * slope.sign()
    loss = clean + F.cross_entropy(model(attacked), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
