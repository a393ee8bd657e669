"""Checkpoint a block that hands back its results in a dataclass."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CAUSE = "reentrant-checkpoint"


def case():
    torch.manual_seed(0)

    @dataclass
    class Result:
        hidden: torch.Tensor

    stem, body, head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def block(x):
        return Result(hidden=F.gelu(body(x)))

    result = checkpoint(block, stem(torch.randn(5, 4)), use_reentrant=True)  # <- cause
    return head(result.hidden).square().mean(), body.weight


def fixed():
    torch.manual_seed(0)

    @dataclass
    class Result:
        hidden: torch.Tensor

    stem, body, head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def block(x):
        return Result(hidden=F.gelu(body(x)))

    result = checkpoint(block, stem(torch.randn(5, 4)), use_reentrant=False)
    return head(result.hidden).square().mean(), body.weight
