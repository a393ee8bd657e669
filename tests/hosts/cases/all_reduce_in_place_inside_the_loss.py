"""Batch statistics are summed over ranks behind autograd's back, which halves the gradient."""

# expect: non-differentiable
# as: warning
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.nn

BROKEN = "--fixed" not in sys.argv
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 4))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for step in range(5):
        codes = net(torch.randn(16, 6))
        moments = codes.T @ codes / 32
        if BROKEN:
            dist.all_reduce(moments)  # <- cause
        else:
            moments = dist.nn.all_reduce(moments)
        optimizer.zero_grad()
        (moments - torch.eye(4)).square().sum().backward()
        optimizer.step()
        if rank == step == 0:
            print(f"{net.module.weight.grad.norm():.4f}", flush=True)
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing DDP may hang
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store",), 2, start_method="fork")
