"""Only a picture is optimized; the network that measures it is in eval mode and in no optimizer."""

import torch
from torch import nn

torch.manual_seed(0)


def main():
    wanted = torch.rand(1, 3, 8, 8)
    picture = torch.rand(1, 3, 8, 8).requires_grad_()
    optimizer = torch.optim.Adam([picture], lr=0.05)
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)).eval()
    for step in range(20):
        loss = (features(picture) - features(wanted)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, f"{loss.item():.6f}")


main()
