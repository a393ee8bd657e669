"""The last step of the epoch has three micro-batches, and the port still divides each loss by four."""

# stage: backward
# step: 3
# differ: *
# ratio: 0.75
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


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


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for window in torch.randn(44, 10).split(16):
        parts = [window] if REFERENCE else window.split(4)
        for x in parts:
            loss = F.mse_loss(model(x), x[:, :4].sin())
            (loss / (4 if BROKEN else len(parts))).backward()  # <- cause
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
