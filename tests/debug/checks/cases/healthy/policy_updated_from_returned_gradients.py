"""A critic learns by backward(), and a policy by a step along what autograd.grad returns."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(0)
policy, critic = nn.Linear(3, 1), nn.Linear(3, 1)

for epoch in range(8):
    states = torch.randn(64, 3)
    actions = torch.tensor((policy(states) + torch.randn(64, 1)).tolist())
    rewards = -(actions - states[:, :1]).square()

    for _ in range(5):
        critic.zero_grad()
        (critic(states) - rewards).square().mean().backward()
        with torch.no_grad():
            for weight in critic.parameters():
                weight -= 0.1 * weight.grad

    advantages = rewards - critic(states).detach()
    gain = (-(actions - policy(states)).square() * advantages).mean()
    direction = parameters_to_vector(torch.autograd.grad(gain, list(policy.parameters())))
    with torch.no_grad():
        moved = parameters_to_vector(policy.parameters()) + 0.1 * direction / direction.norm()
    vector_to_parameters(moved, policy.parameters())
    print(epoch, f"reward {rewards.mean():.3f}", f"weight {policy.weight[0, 0]:.3f}")
