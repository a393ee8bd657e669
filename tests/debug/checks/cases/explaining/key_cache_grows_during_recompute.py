"""A decoder whose checkpointed blocks append to a key/value cache, so recomputation sees twice the length."""

# raises: checkpoint
# expect: recomputed-differently
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Cache:
    def __init__(self):
        self.kept = {}

    def extend(self, layer, pair):
        self.kept[layer] = (
            torch.cat([self.kept[layer], pair], 1) if layer in self.kept else pair
        )  # <- cause
        return self.kept[layer]


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.query, self.pair = number, nn.Linear(8, 8), nn.Linear(8, 16, bias=False)

    def forward(self, x, cache):
        pair = self.pair(x)
        if cache is not None:
            pair = cache.extend(self.number, pair)  # <- cause
        keys, values = pair.chunk(2, -1)
        return x + (self.query(x) @ keys.mT / 3).softmax(-1) @ values  # <- cause


class Decoder(nn.Module):
    def __init__(self, use_cache):
        super().__init__()
        self.use_cache, self.embed, self.head = use_cache, nn.Embedding(15, 8), nn.Linear(8, 15)
        self.blocks = nn.ModuleList(Block(i) for i in range(2))

    def forward(self, ids):
        x, cache = self.embed(ids), Cache() if self.use_cache else None
        for block in self.blocks:
            x = checkpoint(block, x, cache, use_reentrant=False)  # <- cause
        return self.head(x)


model = Decoder(use_cache=BROKEN)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(4):
    ids = torch.randint(15, (2, 7))
    loss = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, f"{loss.item():.4f}")
