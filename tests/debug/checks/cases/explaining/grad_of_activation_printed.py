"""Look at the gradient of a convolution's output after backward; there is no optimizer."""

# expect: non-leaf
# as: either
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def describe(name, tensor):
    grad = tensor.grad  # <- cause
    print(
        name,
        "requires grad:",
        tensor.requires_grad,
        "| grad:",
        None if grad is None else tuple(grad.shape),
    )


pixels = torch.rand(4, 2, 6, 6, requires_grad=True)
layer = nn.Conv2d(2, 3, 3)
response = layer(pixels)  # <- cause
if not BROKEN:
    response.retain_grad()
response.sum().backward()
describe("pixels", pixels)
describe("response", response)
