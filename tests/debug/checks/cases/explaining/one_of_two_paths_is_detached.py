"""Place probes to shrink a variance; one factor that depends on them is cached detached."""

# expect: detached
# as: warning
# options: --all-cuts
import sys

import torch

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
grid, probes = torch.rand(8, 2), torch.nn.Parameter(torch.rand(3, 2))
optimizer = torch.optim.Adam([probes], 0.01)


def similarity(a, b):
    return (-(a[:, None] - b).square().sum(-1)).exp()


for step in range(6):
    inverse = torch.linalg.inv(similarity(probes, probes) + 0.1 * torch.eye(3))
    cache = inverse.detach() if BROKEN else inverse  # <- cause
    cross = similarity(grid, probes)
    loss = (1 - ((cross @ cache) * cross).sum(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f} {probes.grad.norm():.4f}")
