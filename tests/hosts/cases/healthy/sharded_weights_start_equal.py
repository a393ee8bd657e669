"""Each rank owns other output columns, whose biases start as the same zeros and then part."""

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
    model = nn.Linear(4, 2)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, 2 * rank : 2 * rank + 2]).backward()
        optimizer.step()
    return f"the shards are the same: {same_on_both(model.bias)}"


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=wait)
    result = train(rank)
    if rank == 0:
        print(result)
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing the group may hang
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
