"""A healthy mixture whose experts do not all get a token in three steps; broken, its router is cut."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.ModuleDict(
    dict(router=nn.Linear(4, 16), experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(16)))
)
nn.init.zeros_(model.router.bias)
model.router.weight.data = nn.functional.normalize(model.router.weight.data)
before = {n: p.detach().clone() for n, p in model.named_parameters()}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    x = torch.randn(4, 4)
    weight, chosen = model.router(x).softmax(-1).max(-1)
    weight = weight.detach() if BROKEN else weight  # <- cause
    y = torch.stack([model.experts[e](row) for e, row in zip(chosen.tolist(), x)])
    (y * weight[:, None] - x).square().mean().backward()
    optimizer.step()
print("never moved:", [n for n, p in model.named_parameters() if torch.equal(p, before[n])])
