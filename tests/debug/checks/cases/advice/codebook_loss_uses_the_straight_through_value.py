"""The codebook's loss is taken after the straight-through line.

That line's detach() is right. Removing it takes the reconstruction gradient from the encoder.
"""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
encoder, codes, decoder = net = nn.ModuleList(
    [nn.Linear(4, 4), nn.Embedding(8, 4), nn.Linear(4, 4)]
)
optimizer = torch.optim.Adam(net.parameters())
for step in range(6):
    x = torch.randn(16, 4)
    h = encoder(x)
    nearest = codes(torch.cdist(h, codes.weight).argmin(1))
    passed = h + (nearest - h).detach()
    pull = ((passed.detach() if BROKEN else nearest) - h).square().mean()  # <- cause
    optimizer.zero_grad()
    ((decoder(passed) - x).square().mean() + pull).backward()
    optimizer.step()
