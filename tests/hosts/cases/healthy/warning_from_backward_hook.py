"""torch warns from inside backward. The warning must name this file's line, as under python."""

import warnings

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
model.register_full_backward_hook(lambda module, inputs, outputs: None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for step in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
print([(each.filename.rsplit("/")[-1], each.lineno) for each in caught])
