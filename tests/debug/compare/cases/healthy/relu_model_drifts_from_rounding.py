"""Only rounding differs, yet within a few steps it tips some ReLUs over and the gradients drift apart."""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(128), nn.LayerNorm(128)
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)
        self.up, self.down = nn.Linear(128, 512), nn.Linear(512, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        if REFERENCE:
            future = torch.ones(32, 32, dtype=torch.bool).triu(1)
            mixed = (q @ k.mT / math.sqrt(32)).masked_fill(future, -math.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


def train():
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Embedding(500, 128), *(Block() for _ in range(8)), nn.LayerNorm(128), nn.Linear(128, 500)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(5):
        text = (torch.randint(500, (8, 1)) + torch.randint(3, (8, 33)).cumsum(1)) % 500
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.2f}")


if __name__ == "__main__":
    train()
