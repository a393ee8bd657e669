"""Average curvature into an optimizer's state without detaching it, so that memory grows at each step."""

# expect: kept-graph
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class GaussNewton(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self, closure):
        loss, inputs, outputs = closure()
        weights = self.param_groups[0]["params"]
        grads = torch.autograd.grad(loss, [*weights, *outputs])
        for weight, grad, given, by_output in zip(weights, grads, inputs, grads[len(weights) :]):
            curvature = by_output.square().T @ (given if BROKEN else given.detach()).square()
            state = self.state[weight]
            state["curvature"] = 0.9 * state.get("curvature", 1.0) + 0.1 * curvature  # <- cause
            weight.data -= self.defaults["lr"] * grad / (state["curvature"].data + 1)
        return loss


model = nn.Sequential(nn.Linear(4, 16, bias=False), nn.Linear(16, 1, bias=False))
optimizer = GaussNewton(model.parameters(), lr=0.1)
for step in range(60):
    x = torch.randn(32, 4)

    def closure():
        first = model[0](x)
        hidden = first.tanh()
        second = model[1](hidden)
        return F.mse_loss(second, x[:, :1]), [x, hidden], [first, second]

    loss = optimizer.step(closure)
print(
    f"loss {loss.item():.3f}, the state has a graph: {optimizer.state[model[1].weight]['curvature'].requires_grad}"
)
