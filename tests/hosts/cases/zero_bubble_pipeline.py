"""A zero-bubble schedule splits backward into calls of autograd.grad; the last stage has a cut."""

# expect: detached
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

BROKEN = "--fixed" not in sys.argv


class Stage(nn.Module):
    def __init__(self, is_cut):
        super().__init__()
        self.first, self.second, self.is_cut = nn.Linear(4, 4), nn.Linear(4, 4), is_cut

    def forward(self, x):
        h = self.first(x).tanh()
        return x + self.second(h.detach() if self.is_cut else h)  # <- cause


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.ModuleList(Stage(BROKEN and index == 3) for index in (rank, rank + 2))
    before = {n: p.detach().clone() for n, p in model.named_parameters()}
    stages = [
        PipelineStage(part, rank + 2 * i, 4, torch.device("cpu")) for i, part in enumerate(model)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        schedule.step(torch.randn(8, 4)) if rank == 0 else schedule.step(target=torch.randn(8, 4))
        optimizer.step()
    if rank == 1:
        print("never moved:", [n for n, p in model.named_parameters() if torch.equal(p, before[n])])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
