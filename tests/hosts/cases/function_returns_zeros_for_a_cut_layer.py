"""Differentiate inside a custom backward, as an adjoint solver does, and fill None with zeros."""

# expect: detached zero-gradient
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.encoder(x).tanh()
        return self.head(h.detach() if BROKEN else h)  # <- cause


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *weights):
        ctx.save_for_backward(x)
        return model(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            out = model(*ctx.saved_tensors)
        return None, *torch.autograd.grad(
            out, list(model.parameters()), grad, materialize_grads=True
        )


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    loss = Adjoint.apply(torch.randn(8, 4), *model.parameters()).square().mean()  # <- cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
