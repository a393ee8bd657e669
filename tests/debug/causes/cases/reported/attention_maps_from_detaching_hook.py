"""Distil class activation maps that a hook-based helper computes."""

import torch
from torch import nn

CAUSE = "detached"
ALSO = ["no-grad"]


def case():
    torch.manual_seed(0)
    conv, head, seen = nn.Conv2d(1, 3, 3), nn.Linear(3, 2), {}

    def record(module, args, output):
        seen["maps"] = output.detach()  # <- cause
        output.register_hook(lambda grad: seen.update(slopes=grad.detach()))

    handle = conv.register_forward_hook(record)
    head(conv(torch.randn(2, 1, 6, 6)).relu().mean((2, 3)))[:, 0].mean().backward(retain_graph=True)
    handle.remove()
    with torch.no_grad():  # <- cause
        attention = (
            (seen["slopes"].mean((2, 3), keepdim=True) * seen["maps"]).sum(1).relu()
        )  # <- cause
    return (attention - torch.rand(2, 4, 4)).abs().mean(), conv.weight


def fixed():
    torch.manual_seed(0)
    conv, head, seen = nn.Conv2d(1, 3, 3), nn.Linear(3, 2), {}

    def record(module, args, output):
        seen["maps"] = output
        output.register_hook(lambda grad: seen.update(slopes=grad.detach()))

    handle = conv.register_forward_hook(record)
    head(conv(torch.randn(2, 1, 6, 6)).relu().mean((2, 3)))[:, 0].mean().backward(retain_graph=True)
    handle.remove()
    with torch.enable_grad():
        attention = (seen["slopes"].mean((2, 3), keepdim=True) * seen["maps"]).sum(1).relu()
    return (attention - torch.rand(2, 4, 4)).abs().mean(), conv.weight
