"""Choose the point at which linearised dynamics come closest to a given matrix."""

import torch

CAUSE = "no-create-graph"


def case():
    torch.manual_seed(0)
    mixing = torch.randn(3, 3)

    def dynamics(state):
        return torch.sin(mixing @ state)

    point = torch.randn(3, requires_grad=True)
    linear = torch.autograd.functional.jacobian(dynamics, point)  # <- cause
    return (linear + torch.eye(3)).square().sum(), point


def fixed():
    torch.manual_seed(0)
    mixing = torch.randn(3, 3)

    def dynamics(state):
        return torch.sin(mixing @ state)

    point = torch.randn(3, requires_grad=True)
    linear = torch.autograd.functional.jacobian(dynamics, point, create_graph=True)
    return (linear + torch.eye(3)).square().sum(), point
