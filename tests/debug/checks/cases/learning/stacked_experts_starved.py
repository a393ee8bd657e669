"""The experts are slices of one parameter, and the router never picks six of the eight."""

# expect: unused zero-gradient
# as: warning
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.ParameterDict(
    {"router": torch.randn(4, 8), "bias": torch.zeros(8), "experts": torch.randn(8, 4, 4)}
)
model["bias"].data[2:] = -50 if BROKEN else 0
before = model["experts"].detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    x = torch.randn(256, 4)
    weight, chosen = (x @ model["router"] + model["bias"]).softmax(-1).topk(2)
    y = torch.einsum("ti,tkij,tk->tj", x, model["experts"][chosen], weight)
    y.square().mean().backward()
    optimizer.step()
print("experts that never moved:", (model["experts"] == before).flatten(1).all(1).sum().item())
