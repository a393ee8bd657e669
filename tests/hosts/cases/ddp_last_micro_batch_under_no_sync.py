"""An off-by-one keeps every micro-batch under no_sync(), so the ranks drift apart."""

# expect: ranks-diverged
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

BROKEN = "--fixed" not in sys.argv


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        for micro in range(2):
            is_last = micro == (2 if BROKEN else 1)
            with torch.enable_grad() if is_last else model.no_sync():  # <- cause
                model(torch.randn(8, 4) + rank).square().mean().backward()
        optimizer.step()
    both = [torch.empty(1, 4), torch.empty(1, 4)]
    dist.all_gather(both, model.module.weight.detach())
    if rank == 0:
        print("ranks agree:", torch.equal(*both))
    dist.barrier()
    time.sleep(0.3)  # gloo's threads need the GIL once more, or freeing DDP may hang
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
