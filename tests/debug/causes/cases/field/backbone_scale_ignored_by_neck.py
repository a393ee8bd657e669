"""Put a multi-scale backbone in front of a head that reads one scale, under DDP."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "dead-end"


def case():
    torch.manual_seed(0)
    stages = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(2))
    head = nn.Linear(8, 3)
    h, scales = torch.randn(4, 8), []
    for stage, norm in zip(stages, norms):
        h = stage(h).tanh()
        scales.append(norm(h))  # <- cause
    peak = scales[-1].detach().abs().max()
    logits = head(scales[-1])
    return F.cross_entropy(logits, torch.tensor([0, 1, 2, 0])), norms[0].weight


def fixed():
    torch.manual_seed(0)
    stages = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(2))
    head = nn.Linear(8, 3)
    h, scales = torch.randn(4, 8), []
    for stage, norm in zip(stages, norms):
        h = stage(h).tanh()
        scales.append(norm(h))
    peak = scales[-1].detach().abs().max()
    logits = head(scales[0] + scales[-1])
    return F.cross_entropy(logits, torch.tensor([0, 1, 2, 0])), norms[0].weight
