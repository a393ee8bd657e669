"""Subtract a detached maximum, and go through one graph twice on purpose."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 5)
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(8, 4)
    logits = model(x)
    top = logits.max(1, keepdim=True).values.detach()
    loss = ((logits - top).exp().sum(1).log() + top[:, 0] - logits[:, 0]).mean()
    torch.autograd.grad(loss, model.weight, retain_graph=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
