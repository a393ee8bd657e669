"""A cache that is emptied after each step is filled by the evaluation, and the next epoch trains on it."""

# expect: no-grad
# raises: does not require grad
# options: --steps all
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Nodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.cached = None

    def train(self, mode=True):
        if not BROKEN:
            self.cached = None
        return super().train(mode)

    def enrich(self):
        features = self.table(torch.arange(10))
        return self.mix(features).tanh()

    def forward(self, sources):
        if self.cached is None:  # <- cause
            self.cached = self.enrich()  # <- cause
        return self.cached[sources] @ self.cached.T  # <- cause


model, edges = Nodes(), torch.randint(10, (40, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    model.train()
    for batch in edges.split(8):
        loss = F.cross_entropy(model(batch[:, 0]), batch[:, 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.cached = None
    model.eval()
    with torch.no_grad():
        print(f"{F.cross_entropy(model(edges[:, 0]), edges[:, 1]):.4f}")
