"""Step only the head at first, and the encoder later."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.encoder(x).tanh()
        return self.head(h.detach() if BROKEN else h)  # <- cause


model = Net()
slow, fast = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.encoder, model.head))
for step in range(100):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    fast.step()
    if step >= 50:
        slow.step()
