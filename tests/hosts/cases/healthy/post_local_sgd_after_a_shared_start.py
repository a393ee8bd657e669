"""torch's post-local SGD: two steps in common, then local ones, averaged at every fifth."""

import datetime
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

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
    model = nn.parallel.DistributedDataParallel(mlp())
    alone, _ = dist.new_subgroups(1)
    state = local.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, local.post_localSGD_hook)
    averager = PeriodicModelAverager(period=5, warmup_steps=2)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), values(model)
    for _ in range(13):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
        averager.average_parameters(model.parameters())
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
