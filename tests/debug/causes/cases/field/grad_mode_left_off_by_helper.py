"""Train a small network after calling a denoiser that computes its own gradient."""

import torch
from torch import nn

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)

    def denoise(image):
        torch.set_grad_enabled(True)
        probe = image.detach().requires_grad_()
        (slope,) = torch.autograd.grad(probe.diff().pow(2).sum(), probe)
        torch.set_grad_enabled(False)  # <- cause
        return image - 0.1 * slope

    net = nn.Linear(12, 2)
    try:
        clean = denoise(torch.randn(3, 12))
        loss = net(clean).pow(2).mean()
    finally:
        torch.set_grad_enabled(True)  # only so that this file leaves the process as it found it
    return loss, net.weight


def fixed():
    torch.manual_seed(0)

    def denoise(image):
        previous = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        probe = image.detach().requires_grad_()
        (slope,) = torch.autograd.grad(probe.diff().pow(2).sum(), probe)
        torch.set_grad_enabled(previous)
        return image - 0.1 * slope

    net = nn.Linear(12, 2)
    try:
        clean = denoise(torch.randn(3, 12))
        loss = net(clean).pow(2).mean()
    finally:
        torch.set_grad_enabled(True)  # only so that this file leaves the process as it found it
    return loss, net.weight
