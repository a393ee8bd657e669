"""Train the router of a top-1 mixture of experts."""

import torch
from torch import nn

CAUSE = "zero-gradient"


def case():
    torch.manual_seed(0)
    router, experts = nn.Linear(6, 4), nn.Linear(6, 4)
    x = torch.randn(7, 6)
    best, index = router(x).topk(1, dim=1)
    share = best.softmax(dim=1)  # <- cause
    load = torch.bincount(index.flatten(), minlength=4).tolist()
    return (share * experts(x).gather(1, index)).pow(2).mean(), router.weight


def fixed():
    torch.manual_seed(0)
    router, experts = nn.Linear(6, 4), nn.Linear(6, 4)
    x = torch.randn(7, 6)
    share, index = router(x).softmax(dim=1).topk(1, dim=1)
    load = torch.bincount(index.flatten(), minlength=4).tolist()
    return (share * experts(x).gather(1, index)).pow(2).mean(), router.weight
