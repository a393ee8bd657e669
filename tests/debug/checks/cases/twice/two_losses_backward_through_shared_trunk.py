"""Send two losses back one after the other, although they share a generator pass."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(3, 6), nn.Tanh())
critic, inverter = nn.Linear(6, 1).requires_grad_(False), nn.Linear(6, 3)
optimizer = torch.optim.Adam([*generator.parameters(), *inverter.parameters()])
for step in range(6):
    code = torch.randn(8, 3)
    image = generator(code)  # <- cause  # <- victim
    adversarial = F.softplus(-critic(image)).mean()
    recovery = F.mse_loss(inverter(image), code)
    optimizer.zero_grad()
    if BROKEN:
        adversarial.backward()  # <- freed
        recovery.backward()
    else:
        (adversarial + recovery).backward()
    optimizer.step()
    print(step, adversarial.item(), recovery.item())
