"""Ask for forces on a batch whose edge vectors a dataset transform made before collation."""

import torch
from torch import nn

CAUSE = "enabled-late"
ALSO = ["derived-input"]


def case():
    torch.manual_seed(0)

    def transform(positions):
        return {"pos": positions, "edges": positions[1:] - positions[:-1]}  # <- cause

    samples = [transform(torch.randn(4, 3)) for _ in range(2)]
    batch = {key: torch.cat([s[key] for s in samples]) for key in samples[0]}  # <- cause
    batch["pos"].requires_grad_(True)  # <- cause
    model = nn.Sequential(nn.Linear(1, 6), nn.SiLU(), nn.Linear(6, 1))
    return model(batch["edges"].norm(dim=1, keepdim=True)).sum(), batch["pos"]


def fixed():
    torch.manual_seed(0)

    def transform(positions):
        return {"pos": positions, "edges": positions[1:] - positions[:-1]}

    samples = [transform(torch.randn(4, 3)) for _ in range(2)]
    batch = {key: torch.cat([s[key] for s in samples]) for key in samples[0]}
    batch["pos"].requires_grad_(True)
    batch["edges"] = batch["pos"].view(2, 4, 3).diff(dim=1).flatten(0, 1)
    model = nn.Sequential(nn.Linear(1, 6), nn.SiLU(), nn.Linear(6, 1))
    return model(batch["edges"].norm(dim=1, keepdim=True)).sum(), batch["pos"]
