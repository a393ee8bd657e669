"""Draw a Grad-CAM map for a classifier whose backbone was frozen for fine-tuning."""

import torch
from torch import nn

CAUSE = "frozen"


def case():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3))
    head = nn.Linear(6, 3)
    backbone.requires_grad_(False)  # <- cause
    seen = {}
    backbone[2].register_forward_hook(lambda mod, args, out: seen.update(maps=out))
    scan = torch.rand(1, 1, 10, 10)
    scores = head(backbone(scan).mean((2, 3)))
    best = scores.detach().argmax().item()
    return scores[0, best], seen["maps"]


def fixed():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3))
    head = nn.Linear(6, 3)
    backbone.requires_grad_(False)
    seen = {}
    backbone[2].register_forward_hook(lambda mod, args, out: seen.update(maps=out))
    scan = torch.rand(1, 1, 10, 10)
    scan.requires_grad_()
    scores = head(backbone(scan).mean((2, 3)))
    best = scores.detach().argmax().item()
    return scores[0, best], seen["maps"]
