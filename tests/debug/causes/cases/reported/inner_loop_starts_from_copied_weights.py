"""Meta-learn an initialisation with an unrolling helper that copies the weights by default."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "detached"
ALSO = ["replaced", "rewrapped"]


def case():
    torch.manual_seed(0)

    def functional_weights(module, copy_first=True):
        weights = {name: p.clone() for name, p in module.named_parameters()}
        if copy_first:
            weights = {name: p.detach().requires_grad_() for name, p in weights.items()}  # <- cause
        return weights

    model, x, y = nn.Linear(3, 1), torch.randn(5, 3), torch.randn(5, 1)
    fast = functional_weights(model)  # <- cause
    inner = F.mse_loss(torch.func.functional_call(model, fast, x), y)
    grads = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
    fast = {name: p - 0.1 * g for (name, p), g in zip(fast.items(), grads)}
    return F.mse_loss(torch.func.functional_call(model, fast, x), y), model.weight


def fixed():
    torch.manual_seed(0)

    def functional_weights(module, copy_first=True):
        weights = {name: p.clone() for name, p in module.named_parameters()}
        if copy_first:
            weights = {name: p.detach().requires_grad_() for name, p in weights.items()}
        return weights

    model, x, y = nn.Linear(3, 1), torch.randn(5, 3), torch.randn(5, 1)
    fast = functional_weights(model, copy_first=False)
    inner = F.mse_loss(torch.func.functional_call(model, fast, x), y)
    grads = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
    fast = {name: p - 0.1 * g for (name, p), g in zip(fast.items(), grads)}
    return F.mse_loss(torch.func.functional_call(model, fast, x), y), model.weight
