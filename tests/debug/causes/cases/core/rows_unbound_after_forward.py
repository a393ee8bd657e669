"""Get each sample's gradient by splitting the batch and its outputs into rows."""

import torch
from torch import nn

CAUSE = "derived-input"


def case():
    layer = nn.Linear(4, 7)
    batch = torch.rand(5, 4, requires_grad=True)
    results = layer(batch).unbind(0)
    samples = batch.unbind(0)  # <- cause
    return results[2], samples[2]


def fixed():
    layer = nn.Linear(4, 7)
    batch = torch.rand(5, 4, requires_grad=True)
    samples = batch.unbind(0)
    results = layer(torch.stack(samples)).unbind(0)
    return results[2], samples[2]
