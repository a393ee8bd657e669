"""A second log_softmax changes nothing, and a softmax that gates the logits is no fault."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(40):
    x = torch.randn(32, 4)
    gate, value = model(x).chunk(2, 1)
    loss = F.cross_entropy((gate.softmax(1) * value).log_softmax(1), x.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"{loss.item():.4f}")
