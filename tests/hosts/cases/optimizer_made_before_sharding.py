"""Make the optimizer before FSDP swaps the parameters, so that it steps tensors that are no longer used."""

# expect: replaced not-in-optimizer
import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def train(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    early = torch.optim.SGD(model.parameters(), lr=0.1) if BROKEN else None
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = early or torch.optim.SGD(model.parameters(), lr=0.1)
    x, losses = torch.randn(16, 4), []
    for _ in range(5):
        loss = F.mse_loss(model(x), x[:, :2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return f"the loss fell: {losses[-1] < losses[0]}"


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=wait)
    result = train(rank)
    if rank == 0:
        print(result)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
