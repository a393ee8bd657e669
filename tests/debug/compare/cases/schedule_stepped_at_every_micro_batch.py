"""With accumulation the schedule advances at each micro-batch, so the rate falls twice as fast."""

# stage: update
# step: 2
# differ: *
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


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 100)
    parts = 1 if REFERENCE else 2
    for x, y in batches():
        for some_x, some_y in zip(x.chunk(parts), y.chunk(parts)):
            loss = F.mse_loss(model(some_x), some_y)
            (loss / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
        for _ in range(parts if BROKEN else 1):  # <- cause
            schedule.step()  # <- cause
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
