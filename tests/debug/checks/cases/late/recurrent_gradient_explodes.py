"""The state is never normalised, so longer sequences blow the gradient up, and the loss never comes back."""

# expect: exploding-gradient
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)

model = nn.ModuleDict(
    {"input": nn.Linear(4, 8), "cell": nn.Linear(8, 8, bias=False), "head": nn.Linear(8, 1)}
)
model.cell.weight.data = 1.3 * torch.eye(8)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
for step in range(200):
    x = torch.randn(4 if step < 120 else 4 + (step - 120) // 2, 16, 4)
    state = torch.zeros(16, 8)
    for item in x:
        state = model.cell(state) + model.input(item)
        if not BROKEN:
            state = F.layer_norm(state, (8,))
    loss = F.mse_loss(model.head(state), x[-1, :, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item() > 1e6, loss.isfinite().item())
