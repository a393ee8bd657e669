"""The first layer is frozen with requires_grad_(False) before the loop, and only the head is trained."""

# options: --all-cuts
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
for step in range(6):
    x = torch.randn(8, 16)
    loss = F.cross_entropy(model(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f}")
