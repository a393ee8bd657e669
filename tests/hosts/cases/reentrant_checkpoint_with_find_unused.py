"""A backbone with reentrant checkpoints under DDP with find_unused_parameters=True: marked as ready twice."""

# expect: autograd-error reentrant-checkpoint
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BROKEN = "--fixed" not in sys.argv
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.manual_seed(0)


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            for _ in range(2)
        )

    def forward(self, images):
        x = self.patches(images).flatten(2).mT
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=BROKEN)  # <- cause
        return self.head(x.mean(1))


def main(folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(Backbone(), find_unused_parameters=True)  # <- cause
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(5):
        loss = F.cross_entropy(model(torch.randn(4, 3, 8, 8)), torch.randint(4, (4,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing DDP may hang
    dist.barrier()
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    main(folder)
