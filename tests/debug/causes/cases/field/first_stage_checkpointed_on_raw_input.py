"""Save memory by checkpointing the first stage of a network."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CAUSE = "reentrant-checkpoint"


def case():
    torch.manual_seed(0)
    stem, head = nn.Sequential(nn.Linear(6, 10), nn.GELU()), nn.Linear(10, 2)
    x = torch.randn(4, 6)
    h = checkpoint(stem, x, use_reentrant=True)  # <- cause
    logits = head(h)
    guesses = logits.detach().argmax(1)
    return F.cross_entropy(logits, torch.tensor([0, 1, 1, 0])), stem[0].weight


def fixed():
    torch.manual_seed(0)
    stem, head = nn.Sequential(nn.Linear(6, 10), nn.GELU()), nn.Linear(10, 2)
    x = torch.randn(4, 6)
    h = checkpoint(stem, x, use_reentrant=False)
    logits = head(h)
    guesses = logits.detach().argmax(1)
    return F.cross_entropy(logits, torch.tensor([0, 1, 1, 0])), stem[0].weight
