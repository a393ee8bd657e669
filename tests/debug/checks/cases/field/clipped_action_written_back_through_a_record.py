"""A record can store a value or copy it into the old one; the caller that clips an action picks the wrong way."""

# expect: modified-in-place
# raises: modified by an inplace operation
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Record(dict):
    def store(self, key, value, reuse_memory):
        if reuse_memory:
            self[key].copy_(value)
        else:
            self[key] = value


def keep_in_bounds(record, limit):
    clipped = torch.maximum(torch.minimum(record["action"], limit), -limit)
    record.store("action", clipped, reuse_memory=BROKEN)  # <- cause


policy = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
optimizer = torch.optim.Adam(policy.parameters(), 0.01)
for step in range(6):
    record = Record(observation=torch.randn(8, 4))
    record.store("action", policy(record["observation"]), reuse_memory=False)
    keep_in_bounds(record, torch.full((2,), 0.5))
    loss = record["action"].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f}")
