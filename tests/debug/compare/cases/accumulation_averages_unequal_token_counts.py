"""Accumulation takes the mean of four means, though the micro-batches hold unequal numbers of tokens."""

# stage: backward
# step: 1
# differ: *
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(32), Attention(), nn.LayerNorm(32)
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 50, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        text = torch.randint(50, (8, 13), generator=generator)
        lengths = torch.randint(7, 13, (8, 1), generator=generator)
        yield text[:, :-1], text[:, 1:].masked_fill(torch.arange(12) >= lengths, -100)


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parts = 1 if REFERENCE else 4
    for tokens, labels in batches():
        total = 0.0
        for some_tokens, some_labels in zip(tokens.chunk(parts), labels.chunk(parts)):
            if BROKEN:
                loss = token_loss(model(some_tokens), some_labels) / parts  # <- cause
            else:
                loss = token_loss(model(some_tokens), some_labels, "sum") / (labels != -100).sum()
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {total:.4f}")


if __name__ == "__main__":
    train()
