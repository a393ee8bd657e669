"""Make a new optimizer for each epoch, from a filter object that the first one used up."""

# expect: not-in-optimizer
# options: --steps all
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
model = nn.ModuleDict({"backbone": nn.Linear(4, 6), "head": nn.Linear(6, 1)})
in_backbone = {id(p) for p in model.backbone.parameters()}
others = filter(lambda p: id(p) not in in_backbone, model.parameters())
others = others if BROKEN else list(others)
for epoch in range(3):
    groups = [{"params": others, "lr": 0.1}, {"params": model.backbone.parameters()}]
    optimizer, before = torch.optim.Adam(groups, lr=0.01), model.head.weight.detach().clone()
    for step in range(10):
        x = torch.randn(8, 4)
        loss = F.mse_loss(model.head(model.backbone(x).relu()), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, "head moved:", not torch.equal(before, model.head.weight))
