"""Train with torch.func.grad, which gives zeros, and no error, for the weights before a cut."""

# expect: detached
import sys

import torch

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
weights = {"inner": torch.randn(4, 8), "outer": torch.randn(8, 1)}


def loss_of(weights, x):
    hidden = (x @ weights["inner"]).tanh()
    hidden = hidden.detach() if BROKEN else hidden  # <- cause
    return (hidden @ weights["outer"] - x[:, :1]).square().mean()


for step in range(6):
    slopes = torch.func.grad(loss_of)(weights, torch.randn(8, 4))
    weights = {name: value - 0.05 * slopes[name] for name, value in weights.items()}
    print(step, f"{slopes['inner'].norm():.4f}")
