"""Train a recurrent net on consecutive windows of one signal, carrying its state along."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
cell, head = nn.GRU(1, 6, batch_first=True), nn.Linear(6, 1)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=0.01)
state = None
for step in range(6):
    time = torch.linspace(step, step + 1, 5).view(1, 5, 1)
    outputs, state = cell(time.sin(), state)  # <- cause  # <- victim
    state = state if BROKEN else state.detach()
    loss = F.mse_loss(head(outputs), time.cos())
    optimizer.zero_grad()
    loss.backward()  # <- freed
    optimizer.step()
    print(step, loss.item())
