"""ZeRO-3 fills the optimizer's groups only during a step, and the encoder is cut off. Needs deepspeed."""

# expect: detached
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
deepspeed.utils.logger.setLevel("ERROR")
BROKEN = "--fixed" not in sys.argv


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.encoder(x).tanh()
        return self.head(h.detach() if BROKEN else h)  # <- cause


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    model = Net()
    before = {n: p.detach().clone() for n, p in model.named_parameters()}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    zero = {"stage": 3, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(4):
        engine.backward(engine(torch.randn(8, 4)).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if rank == 0:
            print(
                "never moved:",
                [n for n, p in model.named_parameters() if torch.equal(p, before[n])],
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
