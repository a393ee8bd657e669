"""A matching cost is solved outside autograd; the Function that attaches its gradient ignores the incoming one."""

# expect: wrong-gradient
# as: warning
# options: --verify
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, cost, value, slope):
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):  # <- cause
        return (ctx.slope if BROKEN else incoming * ctx.slope), None, None  # <- cause


def matching_cost(cost):
    with torch.no_grad():
        chosen = torch.zeros_like(cost).scatter_(1, cost.argmin(1, keepdim=True), 1 / len(cost))
        value = (chosen * cost).sum()
    return Attach.apply(cost, value, chosen)  # <- cause


model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(6):
    made, wanted = model(torch.randn(8, 2)), torch.randn(8, 2) + 2
    cost = (made[:, None] - wanted).square().sum(-1)
    loss = made.square().mean() + 0.01 * matching_cost(cost)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f} {model.weight.grad.norm():.4f}")
