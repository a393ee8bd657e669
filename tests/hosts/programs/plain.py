import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    h = model[:2](torch.randn(8, 4))
    loss = model[2](h.detach() if "--cut" in sys.argv else h).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
