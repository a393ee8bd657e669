"""Drop the last layer's gradient on purpose during the first epoch; it trains afterwards."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    for batch in range(5):
        model(torch.randn(8, 4)).square().mean().backward()
        if epoch == 0:
            for weight in model[2].parameters():
                weight.grad = None
        optimizer.step()
        optimizer.zero_grad()
    print(epoch, model[2].weight.sum().item())
