"""A linear layer that stores its input in half precision was written for 2-D input, and meets token batches."""

# raises: invalid gradient
# expect: autograd-error
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.small, ctx.shape = x.half(), x.shape
        ctx.save_for_backward(weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):  # <- cause
        (weight,) = ctx.saved_tensors
        flat = grad.reshape(-1, grad.shape[-1])
        to_input = flat @ weight if BROKEN else (flat @ weight).view(ctx.shape)  # <- cause
        return to_input, flat.T @ ctx.small.float().flatten(0, -2), flat.sum(0)  # <- cause


class PackedLinear(nn.Linear):
    def forward(self, x):
        return Packed.apply(x, self.weight, self.bias)  # <- cause


def compress(module):
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, PackedLinear(child.in_features, child.out_features))
    return module


model = compress(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 3)))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step in range(5):
    loss = F.cross_entropy(model(torch.randn(4, 5, 6)).mean(1), torch.randint(3, (4,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, f"{loss.item():.4f}")
