"""Run a recurrent layer with substitute weights through functional_call."""

import torch
from torch import nn

CAUSE = "replaced"


def case():
    torch.manual_seed(0)

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.w_in = nn.Parameter(torch.randn(3, 4))
            self.w_back = nn.Parameter(torch.randn(4, 4))
            self.packed = [self.w_in, self.w_back]

        def forward(self, steps):
            h = torch.zeros(4)
            for x in steps:
                h = torch.tanh(x @ self.packed[0] + h @ self.packed[1])  # <- cause
            return h

    cell = Recurrent()
    swapped = {n: w.detach().clone().requires_grad_() for n, w in cell.named_parameters()}
    h = torch.func.functional_call(cell, swapped, (torch.randn(5, 3),))
    return h, swapped["w_back"]


def fixed():
    torch.manual_seed(0)

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.w_in = nn.Parameter(torch.randn(3, 4))
            self.w_back = nn.Parameter(torch.randn(4, 4))
            self.packed = [self.w_in, self.w_back]

        def forward(self, steps):
            self.packed = [self.w_in, self.w_back]
            h = torch.zeros(4)
            for x in steps:
                h = torch.tanh(x @ self.packed[0] + h @ self.packed[1])
            return h

    cell = Recurrent()
    swapped = {n: w.detach().clone().requires_grad_() for n, w in cell.named_parameters()}
    h = torch.func.functional_call(cell, swapped, (torch.randn(5, 3),))
    return h, swapped["w_back"]
