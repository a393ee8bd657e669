"""Custom Functions whose backward is not the derivative on purpose: rounding, reversal and a clamp."""

# options: --verify
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (4 * x).round() / 4)
    backward = staticmethod(lambda ctx, grad: grad)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -0.1 * grad)


class LeakyClamp(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clamp(-0.5, 0.5))
    backward = staticmethod(lambda ctx, grad: grad)


model = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(8, 1)])
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(40):
    x = torch.randn(32, 4)
    h = Round.apply(LeakyClamp.apply(model[0](x)))
    loss = F.cross_entropy(model[1](h), x.argmax(1)) + F.mse_loss(
        model[2](Reverse.apply(h)), x[:, :1]
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
