"""The data are separated by the margin, so the loss and every gradient are zero from then on."""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(16, 4)
y = x[:, :1].sign()
for _ in range(400):
    loss = (1 - y * model(x + y)).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item(), all(not p.grad.any() for p in model.parameters()))
