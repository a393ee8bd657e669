import torch
import torch.nn.functional as F
from torch import nn

import gradwalk


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(12), nn.Linear(12, 22)
        self.act, self.down = nn.GELU(), nn.Linear(22, 12)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    """Its sizes are odd, so that shards are uneven."""

    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(7, 12)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x.to(self.stem.bias.dtype))))


class WrongGelu(nn.Module):
    """Its result is right, and its gradient is that of another function."""

    def forward(self, x):
        return F.gelu(x).detach() + (x - x.detach()) * 0.5


def net(is_broken=False, depth=3):
    torch.manual_seed(0)
    model = Net(depth)
    if is_broken:
        model.blocks[1].act = WrongGelu()
    return model


def batches(steps=3):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        x = torch.randn(16, 7, generator=generator)
        yield x, x[:, :3].sin()


def adam(model, **settings):
    return torch.optim.AdamW(model.parameters(), **{"lr": 1e-3} | settings)


def train(model, optimizer, steps=3, before_step=lambda: None, rows=slice(None)):
    device = next(model.parameters()).device
    for x, y in batches(steps):
        optimizer.zero_grad()
        F.mse_loss(model(x[rows].to(device)).float(), y[rows].to(device)).backward()
        before_step()
        optimizer.step()


def recorded(path, model=None, optimizer=None, loop=train, watching=None, **options):
    model = net() if model is None else model
    with gradwalk.watch(model, record=path, **watching or {}) as watch:
        loop(model, optimizer or adam(model), **options)
    assert path.exists(), watch.report
    return path


def differing(report):
    [group] = report.groups
    assert group.cause == "differs" and not report.ok
    return {finding.name for finding in group.findings}


def wrong_by_the_engine():
    """The parameters whose first gradients WrongGelu changes."""
    grads = []
    for model in (net(), net(is_broken=True)):
        x, y = next(batches())
        F.mse_loss(model(x), y).backward()
        grads.append({name: p.grad for name, p in model.named_parameters()})
    return {
        name for name in grads[0] if not torch.allclose(grads[0][name], grads[1][name], atol=1e-6)
    }
