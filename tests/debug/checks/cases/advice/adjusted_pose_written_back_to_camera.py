"""Scene fitting with learned pose corrections that are stored back on the camera, which comes round again."""

# raises: a second time
# expect: freed-graph
# options: --steps all
import random
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
random.seed(0)


class Camera:
    def __init__(self, number):
        self.number, self.view = number, torch.eye(4)
        self.view[:3, 3] = torch.randn(3) * 0.1
        self.original, self.photo = self.view.clone(), torch.rand(20, 2)


class PoseFix(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.shift = nn.Embedding(count, 3)
        nn.init.zeros_(self.shift.weight)

    def forward(self, to_world, number):
        change = torch.eye(4)
        change[:3, 3] = self.shift(torch.tensor(number))
        return to_world @ change


def render(camera, points):
    local = torch.cat([points, torch.ones(len(points), 1)], 1) @ camera.view.T
    return local[:, :2] / (local[:, 2:3] + 4)


cameras = [Camera(i) for i in range(8)]
points, fix = nn.Parameter(torch.randn(20, 3) * 0.3), PoseFix(len(cameras))
scene_opt, pose_opt = (
    torch.optim.Adam([{"params": [points], "name": "xyz"}], 1e-2),
    torch.optim.Adam(fix.parameters(), 1e-3),
)
pending, smooth = [], 0.0
for iteration in range(1, 21):
    pending = pending or cameras.copy()
    camera = pending.pop(random.randrange(len(pending)))
    to_world = (camera.view if BROKEN else camera.original).inverse()  # <- cause
    camera.view = fix(to_world, camera.number).inverse()  # <- cause
    loss = (render(camera, points) - camera.photo).abs().mean()
    loss.backward()
    with torch.no_grad():
        smooth = 0.4 * loss.item() + 0.6 * smooth
        for optimizer in (scene_opt, pose_opt):
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    if iteration % 4 == 0:
        print(iteration, f"{smooth:.5f}")
