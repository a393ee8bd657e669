"""The backbone is held still by a rate of 0 in its own group."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(
    [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
)
for step in range(12):
    x = torch.randn(16, 4)
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
