"""Each rank's norms see half of the sequence, and their gradients are never added up across the ranks."""

# stage: step backward
# step: 1
# differ: blocks.*.norm.*
import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.chunk(2, 1)[dist.get_rank()].contiguous()

    @staticmethod
    def backward(ctx, grad):
        return joined(grad)


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return joined(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(2, 1)[dist.get_rank()]


def joined(half):
    halves = [torch.empty(half.shape) for _ in range(2)]
    dist.all_gather(halves, half.contiguous())
    return torch.cat(halves, 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(32), Attention()

    def forward(self, x):
        return x + self.attention(
            self.norm(x) if REFERENCE else Join.apply(self.norm(Split.apply(x)))
        )


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 50, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        text = torch.randint(50, (8, 13), generator=generator)
        yield text[:, :-1], text[:, 1:]


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)


def train(rank, ranks):
    torch.manual_seed(0)
    model = Model(3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, labels in batches():
        loss = token_loss(model(tokens), labels)
        loss.backward()
        if ranks > 1 and not BROKEN:  # <- cause
            for block in model.blocks:
                for p in block.norm.parameters():
                    dist.all_reduce(p.grad)
        optimizer.step()
        optimizer.zero_grad()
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
