"""Weights in bfloat16, with a remainder that collects the updates until they count."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Compensated(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            wanted = p.float() + self.state[p].get("rest", 0) - 1e-3 * p.grad.float()
            p.copy_(wanted)
            self.state[p]["rest"] = wanted - p.float()


model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)).bfloat16()
optimizer = Compensated(model.parameters())
for step in range(40):
    x = torch.randn(16, 4)
    x = x.bfloat16()
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
