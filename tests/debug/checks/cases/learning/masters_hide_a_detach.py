"""Step float32 master weights and copy them back, with the encoder cut off."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.encoder(x).tanh()
        return self.head(h.detach() if BROKEN else h)  # <- cause


model = Net().bfloat16()
before = {n: p.detach().clone() for n, p in model.named_parameters()}
pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]
optimizer = torch.optim.Adam([master for _, master in pairs], lr=0.1)
for _ in range(5):
    model.zero_grad()
    model(torch.randn(8, 4).bfloat16()).square().mean().backward()
    for p, master in pairs:
        master.grad = torch.zeros_like(master) if p.grad is None else p.grad.float()
    optimizer.step()
    for p, master in pairs:
        p.data.copy_(master)
print("never moved:", [n for n, p in model.named_parameters() if torch.equal(p, before[n])])
