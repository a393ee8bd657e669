"""Fine-tune in eval mode a critic whose pre-forward hook normalises its weight."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "detached"


def case():
    torch.manual_seed(0)

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.raw = nn.Parameter(torch.randn(3, 5))
            self.bias = nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    def normalise(module, args):
        if module.training:
            module.weight = module.raw / torch.linalg.matrix_norm(module.raw, 2)
        else:
            module.weight = module.weight.detach()  # <- cause

    critic = Critic()
    critic.register_forward_pre_hook(normalise)
    critic(torch.randn(4, 5))
    critic.eval()
    return F.softplus(critic(torch.randn(4, 5))).mean(), critic.raw


def fixed():
    torch.manual_seed(0)

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.raw = nn.Parameter(torch.randn(3, 5))
            self.bias = nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    def normalise(module, args):
        module.weight = module.raw / torch.linalg.matrix_norm(module.raw, 2)

    critic = Critic()
    critic.register_forward_pre_hook(normalise)
    critic(torch.randn(4, 5))
    critic.eval()
    return F.softplus(critic(torch.randn(4, 5))).mean(), critic.raw
