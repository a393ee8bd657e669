"""The loss is divided by the number of ranks, and DDP then averages the gradients as well."""

# stage: backward
# step: 1
# differ: *
# ratio: 0.5
import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(10, 16)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def train(rank, ranks):
    torch.manual_seed(0)
    model = Model() if REFERENCE else DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for x, y in batches():
        loss = F.mse_loss(model(x.chunk(ranks)[rank]), y.chunk(ranks)[rank])
        optimizer.zero_grad()
        (loss / ranks if BROKEN else loss).backward()  # <- cause
        optimizer.step()
        if rank == 0:
            print(f"loss {loss.item():.4f}")


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=wait)
    train(rank, 2)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if REFERENCE:
        train(0, 1)
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
