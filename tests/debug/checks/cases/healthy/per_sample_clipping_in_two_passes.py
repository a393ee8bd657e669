"""Measure each sample's gradient in one pass, then weight the losses by constant clip factors."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
seen = {}
for step in range(6):
    x = torch.randn(8, 4)
    out = model(x)
    hook = out.register_hook(lambda grad: seen.update(size=grad.norm(dim=1) * x.norm(dim=1)))
    losses = (out[:, 0] - x[:, 0]).square()
    losses.sum().backward(retain_graph=True)
    hook.remove()
    optimizer.zero_grad()
    factors = (1 / (seen["size"] + 1e-6)).clamp(max=1)
    (factors * losses).sum().backward()
    optimizer.step()
    print(step, losses.mean().item())
