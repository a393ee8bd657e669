"""Catch the error and exit, as Hydra does."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def main():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(8, 4, requires_grad=True)
    y = model(x.detach() if BROKEN else x).sum()  # <- cause
    [slope] = torch.autograd.grad(y, x, create_graph=True)
    (y + slope.square().sum()).backward()
    optimizer.step()


try:
    main()
except Exception as error:
    print(error, file=sys.stderr)
    sys.exit(1)
