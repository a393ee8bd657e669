"""The second block is checkpointed without its random state, so backward sees another dropout mask."""

# stage: backward
# step: 1
# differ: stem.* blocks.0.* blocks.1.norm.* blocks.1.up.* blocks.1.down.weight
# module: blocks.1
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.drop = nn.LayerNorm(16), nn.Linear(16, 32), nn.Dropout(0.1)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(10, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            if index == 1 and not REFERENCE:
                x = checkpoint(
                    block, x, use_reentrant=False, preserve_rng_state=not BROKEN
                )  # <- cause
            else:
                x = block(x)
        return self.head(x)


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for x, y in batches():
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
