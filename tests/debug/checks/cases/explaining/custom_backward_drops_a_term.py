"""A hand-written SiLU leaves one term of the product rule out of its backward."""

# expect: wrong-gradient
# as: warning
# options: --verify
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):  # <- cause
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return grad * (s if BROKEN else s + x * s * (1 - s))  # <- cause


model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(40):
    x = torch.randn(32, 4)
    loss = F.cross_entropy(model[1](Swish.apply(model[0](x))), x.argmax(1))  # <- cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
