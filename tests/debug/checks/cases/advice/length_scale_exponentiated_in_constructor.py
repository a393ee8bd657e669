"""A Gaussian process whose kernel takes exp() of a Parameter once, when it is built."""

# raises: a second time
# expect: freed-graph
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        if BROKEN:
            self.length = torch.exp(nn.Parameter(torch.zeros(1)))  # <- cause
        else:
            self.log_length = nn.Parameter(torch.zeros(1))
        self.log_height = nn.Parameter(torch.zeros(1))

    def forward(self, a, b):
        length = self.length if BROKEN else self.log_length.exp()
        return self.log_height.exp() * torch.exp(-0.5 * ((a - b.T) / length) ** 2)


class Process(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.log_noise = Kernel(), nn.Parameter(torch.tensor(-2.0))

    def cost(self, x, y):
        lower = torch.linalg.cholesky(
            self.kernel(x, x) + (self.log_noise.exp() + 1e-5) * torch.eye(len(x))
        )
        white = torch.linalg.solve_triangular(lower, y, upper=False)
        return 0.5 * white.square().sum() + lower.diag().log().sum()


x = torch.linspace(0, 5, 12)[:, None]
y = x.sin() + 0.1 * torch.randn_like(x)
process = Process()
optimizer = torch.optim.Adam(process.parameters(), lr=0.05)
for i in range(6):
    optimizer.zero_grad()
    cost = process.cost(x, y)
    cost.backward()
    optimizer.step()
    print("iteration", i, f"nll {cost.item():.4f}")
