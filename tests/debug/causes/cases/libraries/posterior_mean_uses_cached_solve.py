"""Differentiate a Gaussian process prediction with respect to the observed targets."""

import torch

CAUSE = "detached"


def case():
    torch.manual_seed(0)

    class Process:
        def __init__(self, x, y):
            self.x, self.y, self.solved = x, y, None

        def kernel(self, a, b):
            return torch.exp(-(a[:, None] - b[None]).square().sum(-1))

        def mean(self, x):
            if self.solved is None:
                factor = torch.linalg.cholesky(self.kernel(self.x, self.x) + 0.1 * torch.eye(6))
                self.solved = torch.cholesky_solve(self.y[:, None], factor).detach()  # <- cause
            return self.kernel(x, self.x) @ self.solved

    targets = torch.randn(6, requires_grad=True)
    process = Process(torch.rand(6, 2), targets)
    process.mean(torch.rand(2, 2))
    return process.mean(torch.rand(3, 2, requires_grad=True)).sum(), targets


def fixed():
    torch.manual_seed(0)

    class Process:
        def __init__(self, x, y):
            self.x, self.y, self.solved = x, y, None

        def kernel(self, a, b):
            return torch.exp(-(a[:, None] - b[None]).square().sum(-1))

        def mean(self, x):
            if self.solved is None:
                factor = torch.linalg.cholesky(self.kernel(self.x, self.x) + 0.1 * torch.eye(6))
                self.solved = torch.cholesky_solve(self.y[:, None], factor)
            return self.kernel(x, self.x) @ self.solved

    targets = torch.randn(6, requires_grad=True)
    process = Process(torch.rand(6, 2), targets)
    process.mean(torch.rand(2, 2))
    return process.mean(torch.rand(3, 2, requires_grad=True)).sum(), targets
