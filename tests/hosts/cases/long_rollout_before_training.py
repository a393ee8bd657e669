"""Collect experience for millions of ops before the first step."""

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


model, state = Net(), torch.ones(4)
with torch.no_grad():
    for _ in range(2_500):
        action = model(state)
        for _ in range(1_000):  # the environment, in the cheapest ops there are
            action = action.neg()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
