"""Contrast queries with a queue of old keys, and then put the new keys in the queue."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
encoder, key_encoder = nn.Linear(6, 4), nn.Linear(6, 4).requires_grad_(False)
queue = F.normalize(torch.randn(16, 4), dim=1)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)


@torch.no_grad()
def enqueue(keys, start):
    queue[start : start + len(keys)] = keys  # <- cause


for step in range(6):
    x = torch.randn(4, 6)
    query, key = F.normalize(encoder(x), dim=1), F.normalize(key_encoder(x), dim=1)
    bank = queue.detach() if BROKEN else queue.detach().clone()
    negatives = query @ bank.T  # <- victim
    logits = torch.cat([(query * key).sum(1, keepdim=True), negatives], 1)
    enqueue(key, step * 4 % 16)
    loss = F.cross_entropy(logits / 0.2, torch.zeros(4, dtype=torch.long))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
