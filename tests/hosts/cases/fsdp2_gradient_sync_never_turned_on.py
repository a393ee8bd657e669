"""Gradient sync is turned off for accumulation and never on again: .grad stays None and nothing moves."""

# expect: no-update
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

BROKEN = "--fixed" not in sys.argv


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    before = {n: p.full_tensor().detach().clone() for n, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        for micro in range(2):
            model.set_requires_gradient_sync(micro == (2 if BROKEN else 1))
            model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    still = [n for n, p in model.named_parameters() if torch.equal(p.full_tensor(), before[n])]
    if rank == 0:
        print("never moved:", still)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
