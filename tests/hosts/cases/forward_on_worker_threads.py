"""Run the halves of a batch on threads, as nn.DataParallel does."""

# expect: detached
import sys
from concurrent.futures import ThreadPoolExecutor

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


def parallel_apply(modules, batches):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda module, x: module(x), modules, batches))


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    loss = torch.cat(parallel_apply([model, model], torch.randn(2, 4, 4))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
