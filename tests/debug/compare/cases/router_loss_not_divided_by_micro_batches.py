"""With accumulation the task loss is divided by the micro-batches, and the router's z-loss is not."""

# stage: backward
# step: 1
# differ: stem.* router.*
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.router = nn.Linear(10, 16), nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(4))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x)
        scores = self.router(x)
        weights, chosen = scores.softmax(-1).topk(2)
        mixed = x
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            mixed = mixed.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return self.head(mixed), scores.logsumexp(-1).square().mean()


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def train():
    torch.manual_seed(0)
    model = Mixture()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parts = 1 if REFERENCE else 2
    for x, y in batches():
        for some_x, some_y in zip(x.chunk(parts), y.chunk(parts)):
            guess, z_loss = model(some_x)
            loss = F.mse_loss(guess, some_y)
            (loss / parts + 0.001 * z_loss / (1 if BROKEN else parts)).backward()  # <- cause
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
