"""Stop gradients on purpose, as a VQ-VAE does."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleList([nn.Linear(4, 4), nn.Embedding(6, 4), nn.Linear(4, 4)])
encoder, codes, decoder = model
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(8, 4)
    z = encoder(x)
    nearest = codes(torch.cdist(z, codes.weight).argmin(1))
    rebuilt = decoder(z + (nearest - z).detach())
    loss = (rebuilt - x).square().mean() + (nearest - z.detach()).square().mean()
    loss = loss + 0.25 * (z - nearest.detach()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
