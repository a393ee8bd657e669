"""Ranks step alone under no_sync(), and average their weights at every fourth step."""

import datetime
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def same_on_both(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach().clone())
    return torch.equal(*both)


def train(rank):
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        with model.no_sync():
            F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
        if step % 4 == 3:
            for p in model.parameters():
                dist.all_reduce(p.data.div_(2))
    return f"weights are the same on both ranks: {same_on_both(model.module[0].weight)}"


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=wait)
    result = train(rank)
    if rank == 0:
        print(result)
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing DDP may hang
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
