"""Train a generator on reconstruction plus an adversarial term."""

# expect: detached
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
for_generator, for_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
for step in range(6):
    x = torch.randn(8, 4)
    fake = generator(x)
    for_critic.zero_grad()
    (critic(fake.detach()).mean() - critic(x).mean()).backward()
    for_critic.step()
    fooled = critic(fake.detach() if BROKEN else fake).mean()  # <- cause
    for_generator.zero_grad()
    ((fake - x).abs().mean() - 0.1 * fooled).backward()
    for_generator.step()
