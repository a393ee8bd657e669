"""The second stage cuts its input, so the whole first stage, on another rank, gets zeros."""

# expect: detached
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

BROKEN = "--fixed" not in sys.argv


class Stage(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach() if BROKEN else x)  # <- cause


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Stage(4, 4) if rank else nn.Linear(4, 4)
    before = model.weight.detach().clone()
    schedule = ScheduleGPipe(
        PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        schedule.step(torch.randn(8, 4)) if rank == 0 else schedule.step(target=torch.randn(8, 4))
        optimizer.step()
    if rank == 0:
        print("the first stage moved:", not torch.equal(before, model.weight))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
