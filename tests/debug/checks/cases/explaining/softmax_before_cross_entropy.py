"""Give probabilities to cross_entropy, which takes their softmax again."""

# expect: squashed-twice
# as: warning
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(40):
    x = torch.randn(32, 4)
    y = model(x).softmax(1) if BROKEN else model(x)  # <- cause
    loss = F.cross_entropy(y, x.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
