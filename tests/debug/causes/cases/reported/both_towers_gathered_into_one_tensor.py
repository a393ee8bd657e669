"""Gather both towers' embeddings with a launcher's helper before an InfoNCE loss."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)

    def gather(local):
        everyone = torch.zeros(2 * local.numel())
        dist.all_gather_into_tensor(everyone, local.contiguous().view(-1))  # <- cause
        return everyone.view(-1, local.shape[1])

    left, right = nn.Linear(5, 4), nn.Linear(5, 4)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        a, b = gather(left(torch.randn(3, 5))), gather(right(torch.randn(3, 5)))  # <- cause
    finally:
        dist.destroy_process_group()
    return F.cross_entropy(a @ b.T / 0.1, torch.arange(6)), left.weight


def fixed():
    torch.manual_seed(0)

    def gather(local):
        everyone = torch.zeros(2 * local.numel())
        dist.all_gather_into_tensor(everyone, local.contiguous().view(-1))
        return torch.cat([local, everyone.view(-1, local.shape[1])[len(local) :]])

    left, right = nn.Linear(5, 4), nn.Linear(5, 4)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        a, b = gather(left(torch.randn(3, 5))), gather(right(torch.randn(3, 5)))
    finally:
        dist.destroy_process_group()
    return F.cross_entropy(a @ b.T / 0.1, torch.arange(6)), left.weight
