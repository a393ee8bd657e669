"""Tensor parallelism: the norm that both ranks hold is clipped on rank 0 only, so its copies drift apart."""

# expect: ranks-diverged
import datetime
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def same_on_both(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach().clone())
    return torch.equal(*both)


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


def train(rank):
    torch.manual_seed(rank + 1)
    model = nn.ModuleDict(
        {"norm": nn.LayerNorm(4), "up": nn.Linear(4, 4), "down": nn.Linear(4, 1, bias=False)}
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(0)
    for _ in range(6):
        x = torch.randn(16, 4)
        y = SumForward.apply(model.down(model.up(SumBackward.apply(model.norm(x))).tanh()))
        optimizer.zero_grad()
        F.mse_loss(y, x[:, :1]).backward()
        counted = [p for name, p in model.named_parameters() if rank == 0 or "norm" not in name]
        total = sum(p.grad.square().sum() for p in counted)
        dist.all_reduce(total)
        for p in counted if BROKEN else model.parameters():  # <- cause
            p.grad.mul_((0.1 / total.sqrt()).clamp(max=1))  # <- cause
        optimizer.step()  # <- cause
    return f"norm is the same on both ranks: {same_on_both(model.norm.weight)}"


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
