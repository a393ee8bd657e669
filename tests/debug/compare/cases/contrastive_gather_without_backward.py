"""Embeddings from the other rank come through all_gather, which sends no gradient back to it."""

# stage: backward
# step: 1
# differ: image.* text.*
# ratio: 0.5
import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 8))
        self.text = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 8))
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, images, texts):
        return F.normalize(self.image(images)), F.normalize(self.text(texts)), self.log_scale.exp()


class GatherWithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mine):
        return gather_keeping_mine(mine)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(2)[dist.get_rank()]


def gather_keeping_mine(mine):
    parts = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine.detach())  # <- cause
    parts[dist.get_rank()] = mine
    return torch.cat(parts)


def train(rank, ranks):
    torch.manual_seed(0)
    model = Towers() if REFERENCE else DistributedDataParallel(Towers())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    gather = gather_keeping_mine if BROKEN else GatherWithBackward.apply  # <- cause
    for _ in range(4):
        images = torch.randn(16, 12)
        texts = images[:, :6] + 0.1 * torch.randn(16, 6)
        left, right, scale = model(images.chunk(ranks)[rank], texts.chunk(ranks)[rank])
        if ranks > 1:
            left, right = gather(left), gather(right)
        logits, matches = scale * left @ right.T, torch.arange(16)
        loss = (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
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
