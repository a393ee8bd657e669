"""Only tensors and autograd.grad: entries of a hand-made softplus overflow, and are overwritten afterwards."""

# expect: non-finite
import sys

import numpy as np
import torch

BROKEN = "--fixed" not in sys.argv


def softplus(t):
    large = t > 30
    safe = t if BROKEN else t.clamp(max=30)
    value = (1 + safe.exp()).log()  # <- cause
    value[large] = t[large]
    return value


points = torch.from_numpy(np.array([-2.0, 0.5, 120.0], "float32")).requires_grad_()
values = softplus(points)
print("values", values.detach().numpy())
for i in range(len(values)):
    (row,) = torch.autograd.grad(values[i], points, retain_graph=True)
    print("row", i, row.numpy())
