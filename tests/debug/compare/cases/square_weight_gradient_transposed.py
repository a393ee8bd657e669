"""A custom linear kernel returns the transpose of a square weight's gradient, which has the right norm."""

# stage: backward
# step: 1
# differ: blocks.1.attention.out.weight
# module: blocks.1.attention.out
import sys

import torch
import torch.nn.functional as F
from torch import nn

REFERENCE = "--reference" in sys.argv
BROKEN = not REFERENCE and "--fixed" not in sys.argv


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
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(32), Attention(), nn.LayerNorm(32)
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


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


class LinearKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, torch.einsum(
            "bto,bti->io" if BROKEN else "bto,bti->oi", grad, x
        )  # <- cause


class KernelLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight

    def forward(self, x):
        return LinearKernel.apply(x, self.weight)  # <- cause


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        text = torch.randint(50, (8, 13), generator=generator)
        yield text[:, :-1], text[:, 1:]


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)


def train():
    torch.manual_seed(0)
    model = Model(3)
    if not REFERENCE:
        model.blocks[1].attention.out = KernelLinear(model.blocks[1].attention.out)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, labels in batches():
        loss = token_loss(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
