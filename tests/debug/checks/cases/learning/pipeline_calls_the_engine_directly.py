"""Run backward through the engine itself, as Megatron's pipeline schedules do, with the encoder cut off."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.ModuleDict({"encoder": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    h = model.encoder(torch.randn(8, 4)).tanh()
    loss = model.head(h.detach() if BROKEN else h).square().mean()  # <- cause
    torch.autograd.Variable._execution_engine.run_backward(
        (loss,), (torch.ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    optimizer.step()
    print(step, f"{loss.item():.4f}")
