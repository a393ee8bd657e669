"""Descend by hand, and test each .grad for None before clearing it. One layer is frozen on purpose."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))
shift = torch.zeros(4, requires_grad=True)
for step in range(6):
    for tensor in (shift, *model.parameters()):
        if tensor.grad is not None:
            tensor.grad.zero_()
    loss = (model(torch.randn(8, 4) + shift) - 1).square().mean()
    loss.backward()
    with torch.no_grad():
        for tensor in (shift, *model.parameters()):
            if tensor.grad is not None:
                tensor -= 0.1 * tensor.grad
    print(step, f"{loss.item():.4f}")
