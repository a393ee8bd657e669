"""Integrated gradients for the categorical input of a wide-and-deep model."""

import torch
from torch import nn

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)
    table, head = nn.Embedding(20, 3), nn.Linear(8, 2)
    ids, dense = torch.randint(20, (4, 2)), torch.randn(4, 2)
    scaled = (0.5 * ids.float()).requires_grad_()
    vectors = table(scaled.long())  # <- cause
    logits = head(torch.cat([vectors.flatten(1), dense], 1))
    winners = logits.argmax(1)
    return logits.softmax(1)[:, 0].sum(), scaled


def fixed():
    torch.manual_seed(0)
    table, head = nn.Embedding(20, 3), nn.Linear(8, 2)
    ids, dense = torch.randint(20, (4, 2)), torch.randn(4, 2)
    scaled = (0.5 * table(ids).detach()).requires_grad_()
    vectors = scaled
    logits = head(torch.cat([vectors.flatten(1), dense], 1))
    winners = logits.argmax(1)
    return logits.softmax(1)[:, 0].sum(), scaled
