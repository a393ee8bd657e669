import sys

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.body(x)


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters="--find" in sys.argv)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.ones(4)).backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
