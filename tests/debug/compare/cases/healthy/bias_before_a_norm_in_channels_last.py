"""The port uses channels_last; each bias before a batch norm gets only rounding, which Adam magnifies."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv


def train():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 5),
    )
    layout = torch.contiguous_format if REFERENCE else torch.channels_last
    model.to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(4):
        images, classes = torch.randn(16, 3, 10, 10), torch.randint(5, (16,))
        loss = F.cross_entropy(model(images.contiguous(memory_format=layout)), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
