"""Search for the point where a surrogate's mean is steepest."""

import torch

CAUSE = "rewrapped"
ALSO = ["detached"]


def case():
    torch.manual_seed(0)
    centres, weights = torch.rand(7, 2), torch.randn(7)

    def steepness(points):
        points = torch.autograd.Variable(points, requires_grad=True)  # <- cause
        mean = torch.exp(-(points[:, None] - centres).square().sum(-1)) @ weights
        (slope,) = torch.autograd.grad(mean.sum(), points, create_graph=True)
        return slope.norm(dim=1)

    candidates = torch.rand(4, 2, requires_grad=True)
    return -steepness(candidates).sum(), candidates


def fixed():
    torch.manual_seed(0)
    centres, weights = torch.rand(7, 2), torch.randn(7)

    def steepness(points):
        mean = torch.exp(-(points[:, None] - centres).square().sum(-1)) @ weights
        (slope,) = torch.autograd.grad(mean.sum(), points, create_graph=True)
        return slope.norm(dim=1)

    candidates = torch.rand(4, 2, requires_grad=True)
    return -steepness(candidates).sum(), candidates
