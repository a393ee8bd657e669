"""Train a body by backward(inputs=...), and its head by an optimizer that calls autograd.grad inside its step."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class GaussNewton(torch.optim.Optimizer):
    def __init__(self, layer, lr):
        super().__init__(layer.parameters(), {"lr": lr})
        self.weight = layer.weight
        self.state[self.weight]["curvature"] = torch.ones_like(self.weight)

    def step(self, closure):
        loss, inputs, outputs = closure()
        grad, by_output = torch.autograd.grad(loss, [self.weight, outputs])
        curvature = by_output.square().T @ inputs.detach().square()
        state = self.state[self.weight]
        state["curvature"] = 0.9 * state["curvature"] + 0.1 * curvature
        self.weight.data -= self.defaults["lr"] * grad / (state["curvature"] + 1)
        return loss


body, head = nn.Linear(4, 16), nn.Linear(16, 1, bias=False)
body_optimizer, head_optimizer = (
    torch.optim.SGD(body.parameters(), lr=0.05),
    GaussNewton(head, lr=0.05),
)
start = head.weight.detach().clone()
for step in range(60):
    x = torch.randn(32, 4)

    def closure():
        hidden = body(x).tanh()
        outputs = head(hidden)
        return F.mse_loss(outputs, x[:, :1]), hidden, outputs

    body_optimizer.zero_grad()
    closure()[0].backward(inputs=list(body.parameters()))
    body_optimizer.step()
    loss = head_optimizer.step(closure)
print(f"loss {loss.item():.3f}, the head moved: {not torch.equal(start, head.weight)}")
