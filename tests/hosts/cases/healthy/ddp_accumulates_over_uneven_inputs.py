"""One rank runs out of batches first and waits in join(), while the other goes on."""

import datetime
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def values(model):
    return [p.detach().clone() for p in model.parameters()]


def learned(model, before):
    assert not any(map(torch.equal, values(model), before))
    return "every weight learned"


def train(rank):
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), values(model)
    with model.join():
        for _ in range(2 + 4 * rank):
            x, z = torch.randn(2, 16, 4)
            with model.no_sync():
                F.mse_loss(model(x), x[:, :1]).backward()
            F.mse_loss(model(z), z[:, :1]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return learned(model, before)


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
