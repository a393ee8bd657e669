"""The port is compiled, with a backend that needs no C++ compiler."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(10, 16)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def train():
    torch.manual_seed(0)
    model = Model(2)
    if not REFERENCE:
        model = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for x, y in batches():
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
