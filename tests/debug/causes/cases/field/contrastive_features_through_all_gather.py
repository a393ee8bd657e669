"""Gather embeddings from all workers to enlarge a contrastive batch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)
    encoder, keys = nn.Linear(6, 4), torch.randn(6, 4)
    scale = nn.Parameter(torch.tensor(2.0))
    local = F.normalize(encoder(torch.randn(3, 6)), dim=1)
    spread = local.detach().std()
    parts = [torch.zeros(3, 4) for _ in range(2)]
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        dist.all_gather(parts, local)  # <- cause
    finally:
        dist.destroy_process_group()
    loss = F.cross_entropy(scale * torch.cat(parts) @ keys.T, torch.arange(6))
    return loss, encoder.weight


def fixed():
    torch.manual_seed(0)
    encoder, keys = nn.Linear(6, 4), torch.randn(6, 4)
    scale = nn.Parameter(torch.tensor(2.0))
    local = F.normalize(encoder(torch.randn(3, 6)), dim=1)
    spread = local.detach().std()
    parts = [torch.zeros(3, 4) for _ in range(2)]
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        dist.all_gather(parts, local)
    finally:
        dist.destroy_process_group()
    parts[0] = local
    loss = F.cross_entropy(scale * torch.cat(parts) @ keys.T, torch.arange(6))
    return loss, encoder.weight
