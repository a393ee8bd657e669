"""A condition is the wrong way round: the encoder is cut off after the warm-up, at step 151."""

# expect: detached
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

encoder, head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)
for step in range(300):
    x = torch.randn(16, 8)
    features = encoder(x)
    if BROKEN and step >= 150:
        features = features.detach()  # <- cause
    optimizer.zero_grad()
    F.mse_loss(head(features), x[:, :1]).backward()
    optimizer.step()
print(encoder[0].weight.grad is None)
