"""The port's rotary embedding falls back to its default base in the third of four blocks."""

# stage: forward
# step: 1
# module: blocks.2.attention.rotary
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Rotary(nn.Module):
    def __init__(self, base=10_000.0):
        super().__init__()
        self.register_buffer(
            "angles", torch.arange(12.0)[:, None] * base ** -(torch.arange(4) / 4), persistent=False
        )

    def forward(self, x):
        a, b = x.chunk(2, -1)
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class ComplexRotary(Rotary):
    def forward(self, x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(
            torch.ones_like(self.angles), self.angles
        )
        return torch.cat([turned.real, turned.imag], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.rotary = Rotary(50_000.0)

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        q, k = self.rotary(q), self.rotary(k)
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
        yield text[:, :-1], text[:, 1:]


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)


def train():
    torch.manual_seed(0)
    model = Model(4)
    if not REFERENCE:
        for index, block in enumerate(model.blocks):
            block.attention.rotary = (
                ComplexRotary() if BROKEN and index == 2 else ComplexRotary(50_000.0)
            )  # <- cause
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, labels in batches():
        loss = token_loss(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
