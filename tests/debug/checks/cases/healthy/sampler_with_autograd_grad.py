"""Draw Langevin samples: gradients of a bare tensor, with no module and no optimizer."""

import torch

torch.manual_seed(0)
position = torch.zeros(3)
for step in range(20):
    position.requires_grad_()
    (slope,) = torch.autograd.grad((position - 1).square().sum(), position)
    position = (position - 0.05 * slope + 0.3 * torch.randn(3)).detach()
print(position)
