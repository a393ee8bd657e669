"""ZeRO-2 steps flat partitions on two ranks, and the reference is a plain loop. Needs deepspeed."""

import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

REFERENCE = "--reference" in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(10, 16)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        x = torch.randn(16, 10, generator=generator)
        yield x, x[:, :4].sin() + x[:, 4:8]


def make_engine(model, optimizer, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
    deepspeed.utils.logger.setLevel("ERROR")
    zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(rank, ranks):
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    engine = None if REFERENCE else make_engine(model, optimizer, rank)
    for x, y in batches():
        if REFERENCE:
            loss = F.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        else:
            loss = F.mse_loss(engine(x.chunk(ranks)[rank]), y.chunk(ranks)[rank])
            engine.backward(loss)
            engine.step()
        if rank == 0:
            print(f"loss {loss.item():.4f}")


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=wait)
    train(rank, 2)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if REFERENCE:
        train(0, 1)
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
