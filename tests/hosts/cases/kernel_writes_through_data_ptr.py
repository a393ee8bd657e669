"""Launch a kernel of our own on raw pointers, as Triton does, with no autograd.Function."""

# expect: left-torch
import ctypes
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def copy_kernel(source):
    out = torch.empty_like(source)
    ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)  # <- cause
    return out


model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
copy = copy_kernel if BROKEN else torch.clone
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    loss = model[1](copy(model[0](torch.randn(8, 4)))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
