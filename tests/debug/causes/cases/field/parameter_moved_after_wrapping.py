"""Give a module a learnable gain in the right dtype and device."""

import torch
from torch import nn

CAUSE = "non-leaf"


def case():
    torch.manual_seed(0)

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4)).to(torch.float64)  # <- cause

        def forward(self, x):
            return self.gain * x

    layer = Gain()
    start = layer.gain.detach().clone()
    return layer(torch.randn(3, 4, dtype=torch.float64)).pow(2).mean(), layer.gain


def fixed():
    torch.manual_seed(0)

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4, dtype=torch.float64))

        def forward(self, x):
            return self.gain * x

    layer = Gain()
    start = layer.gain.detach().clone()
    return layer(torch.randn(3, 4, dtype=torch.float64)).pow(2).mean(), layer.gain
