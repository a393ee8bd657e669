"""Fit a camera's position and field of view by passing both to the renderer as overrides."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "unused"
ALSO = ["replaced"]


def case():
    torch.manual_seed(0)

    class Camera:
        def __init__(self):
            self.shift, self.fov = torch.zeros(3), torch.tensor(1.0)

        def project(self, points, **overrides):
            moved = points + overrides.get("shift", self.shift)
            focal = 1 / torch.tan(self.fov / 2)
            return focal * moved[:, :2] / moved[:, 2:]

    shift, fov = nn.Parameter(torch.tensor([0.0, 0.0, 4.0])), nn.Parameter(torch.tensor(0.8))
    pixels = Camera().project(torch.rand(10, 3), shift=shift, fov=fov)
    return F.mse_loss(pixels, torch.rand(10, 2)), fov


def fixed():
    torch.manual_seed(0)

    class Camera:
        def __init__(self):
            self.shift, self.fov = torch.zeros(3), torch.tensor(1.0)

        def project(self, points, **overrides):
            moved = points + overrides.get("shift", self.shift)
            focal = 1 / torch.tan(overrides.get("fov", self.fov) / 2)
            return focal * moved[:, :2] / moved[:, 2:]

    shift, fov = nn.Parameter(torch.tensor([0.0, 0.0, 4.0])), nn.Parameter(torch.tensor(0.8))
    pixels = Camera().project(torch.rand(10, 3), shift=shift, fov=fov)
    return F.mse_loss(pixels, torch.rand(10, 2)), fov
