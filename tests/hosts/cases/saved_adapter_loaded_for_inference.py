"""Go on training from a saved adapter, which the loader freezes unless told otherwise."""

# expect: frozen
# raises: does not require grad
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


@dataclass
class Settings:
    rank: int = 2
    steps: int = 5
    lr: float = 1e-2


class Adapted(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = (
            nn.Linear(base.in_features, rank, bias=False),
            nn.Linear(rank, base.out_features, bias=False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def load_adapter(model, saved, rank, trainable=False):
    model.requires_grad_(False)
    model[1] = Adapted(model[1], rank)
    model.load_state_dict(saved, strict=False)
    for name, weight in model.named_parameters():
        if ".down." in name or ".up." in name:
            weight.requires_grad = trainable  # <- cause
    return model


def late_interaction(queries, pages):
    return torch.einsum("aid,bjd->abij", queries, pages).amax(3).sum(2)


settings = Settings()
saved = {"1.down.weight": torch.randn(2, 8) / 4, "1.up.weight": torch.randn(8, 2) / 4}
model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4))
model = (
    load_adapter(model, saved, settings.rank)
    if BROKEN
    else load_adapter(model, saved, settings.rank, True)
)  # <- cause
groups = [
    {
        "params": [p for n, p in model.named_parameters() if p.requires_grad and "bias" not in n],
        "weight_decay": 0.01,
    },
    {
        "params": [p for n, p in model.named_parameters() if p.requires_grad and "bias" in n],
        "weight_decay": 0.0,
    },
]
optimizer = torch.optim.AdamW(groups, lr=settings.lr)
model.train()
for step in range(settings.steps):
    queries, pages = torch.randint(30, (4, 3)), torch.randint(30, (4, 6))
    scores = late_interaction(
        F.normalize(model(queries), dim=-1), F.normalize(model(pages), dim=-1)
    )
    loss = F.cross_entropy(scores, torch.arange(4))
    loss.backward()
    optimizer.step()
    model.zero_grad()
    print({"step": step, "loss": round(loss.item(), 4)})
