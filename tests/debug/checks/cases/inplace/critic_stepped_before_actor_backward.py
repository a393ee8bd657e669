"""Compute an actor's and a critic's loss, and then update the two in turn."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # <- cause


actor, critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
actor_optimizer = torch.optim.Adam(actor.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())
for step in range(6):
    state, action, reward = torch.randn(8, 3), torch.rand(8, 2), torch.randn(8, 1)
    actor_loss = -critic(torch.cat([state, actor(state).tanh()], 1)).mean()  # <- victim
    critic_loss = F.mse_loss(critic(torch.cat([state, action], 1)), reward)
    if BROKEN:
        update(critic_optimizer, critic_loss)  # <- cause
    update(actor_optimizer, actor_loss)
    if not BROKEN:
        update(critic_optimizer, critic_loss)
    print(step, actor_loss.item(), critic_loss.item())
