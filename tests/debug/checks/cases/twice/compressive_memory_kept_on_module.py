"""Read from and add to an associative memory, with one backward pass for each segment."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.register_buffer("store", torch.zeros(4, 4))

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)  # <- victim
        recalled = query @ self.store
        store = self.store + key.T @ value / len(x)  # <- cause
        self.store = store if BROKEN else store.detach()  # <- cause
        return recalled + (query @ key.T).softmax(-1) @ value


model = Memory()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    for segment in torch.randn(3, 5, 4):
        loss = F.mse_loss(model(segment), segment)
        loss.backward()  # <- freed
    optimizer.step()
    optimizer.zero_grad()
    model.store = torch.zeros(4, 4)
    print(step, loss.item())
