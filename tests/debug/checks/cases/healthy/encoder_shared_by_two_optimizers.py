"""An encoder with its own loss also keeps, on purpose, the gradient from the head's pass."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
for_encoder, for_head = (torch.optim.SGD(m.parameters(), lr=0.05) for m in (encoder, head))
for step in range(10):
    x = torch.randn(16, 4)
    for_encoder.zero_grad()
    for_head.zero_grad()
    loss = F.mse_loss(head(encoder(x)), x[:, :1])
    loss.backward()
    for_head.step()
    (0.1 * encoder(x).abs().mean()).backward()
    for_encoder.step()
print(f"{loss.item():.4f}")
