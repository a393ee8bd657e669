"""The criterion keeps a reference to the model. No weight is tied; the report must not say so."""

import torch
from torch import nn


class Criterion(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).square().mean()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
model[0].requires_grad_(False)
whole = nn.ModuleDict({"model": model, "criterion": Criterion(model)})
optimizer = torch.optim.SGD(whole.parameters(), lr=0.1)
for step in range(6):
    loss = whole.criterion(torch.randn(8, 4))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
