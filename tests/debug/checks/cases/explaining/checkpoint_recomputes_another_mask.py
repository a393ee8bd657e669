"""A mask from a private generator differs when the checkpoint recomputes it; the gradient is wrong."""

# expect: recomputed-differently
# options: --verify
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model, generator = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 1)), torch.Generator()


def block(x):
    mask = torch.rand(8, 64, generator=generator if BROKEN else None) > 0.5  # <- cause
    return model[1](model[0](x) * mask)


optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    optimizer.zero_grad()
    checkpoint(block, torch.randn(8, 4), use_reentrant=False).square().mean().backward()
    optimizer.step()
grads = []
for run in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
    generator.manual_seed(1), torch.manual_seed(1), model.zero_grad()
    run(torch.randn(8, 4)).square().mean().backward()
    grads.append(model[0].weight.grad.clone())
print("gradient is right:", torch.allclose(*grads))
