"""A fused cross-entropy leaves padding out of the loss, but not out of the gradient."""

# stage: backward
# step: 1
# differ: *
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


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        kept, safe = labels != -100, labels.clamp(min=0)
        log_probs = logits.log_softmax(-1)
        ctx.save_for_backward(log_probs, safe, kept)
        return -(log_probs.gather(1, safe[:, None])[:, 0] * kept).sum() / kept.sum()

    @staticmethod
    def backward(ctx, grad):
        log_probs, safe, kept = ctx.saved_tensors
        rows = log_probs.exp() - F.one_hot(safe, log_probs.shape[1]) * kept[:, None]  # <- cause
        if not BROKEN:
            rows = rows * kept[:, None]
        return rows * grad / kept.sum(), None


def batches():
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        text = torch.randint(50, (8, 13), generator=generator)
        lengths = torch.randint(7, 13, (8, 1), generator=generator)
        yield text[:, :-1], text[:, 1:].masked_fill(torch.arange(12) >= lengths, -100)


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    criterion = F.cross_entropy if REFERENCE else FusedCrossEntropy.apply
    for tokens, labels in batches():
        loss = criterion(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    train()
