"""Sequences of any length and dropped layers make a new graph at nearly every step."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.ModuleDict(
    {"cell": nn.GRUCell(4, 8), "blocks": nn.ModuleList(nn.Linear(8, 8) for _ in range(6))}
)
model.head = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(400):
    x, state = torch.randn(int(torch.randint(2, 30, ())), 8, 4), None
    for item in x:
        state = model.cell(item, state)
    for block in model.blocks:
        if torch.rand(()) < 0.7:
            state = state + block(state).tanh()
    loss = F.mse_loss(model.head(state), x[-1, :, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item() < 0.2)
