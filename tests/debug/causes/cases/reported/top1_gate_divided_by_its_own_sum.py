"""Route each token to one expert and renormalise the chosen weights."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    gate, experts = nn.Linear(8, 4, bias=False), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    tokens = torch.randn(32, 8)
    share, chosen = gate(tokens).softmax(-1).topk(1, dim=-1)
    share = share / (share.sum(-1, keepdim=True) + 1e-20)  # <- cause
    outputs = torch.stack([expert(tokens) for expert in experts], 1)
    mixed = share * outputs[torch.arange(32), chosen[:, 0]]
    return F.cross_entropy(mixed, torch.randint(8, (32,))), gate.weight


def fixed():
    torch.manual_seed(0)
    gate, experts = nn.Linear(8, 4, bias=False), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    tokens = torch.randn(32, 8)
    share, chosen = gate(tokens).softmax(-1).topk(1, dim=-1)
    outputs = torch.stack([expert(tokens) for expert in experts], 1)
    mixed = share * outputs[torch.arange(32), chosen[:, 0]]
    return F.cross_entropy(mixed, torch.randint(8, (32,))), gate.weight
