"""Train an encoder through a latent drawn from its predicted distribution."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "non-differentiable"
ALSO = ("no-grad",)


def case():
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(7, 4), nn.Linear(2, 7)
    x = torch.randn(5, 7)
    centre, log_width = encoder(x).chunk(2, dim=1)
    posterior = torch.distributions.Normal(centre, log_width.exp())
    entropy = posterior.entropy().mean().item()
    z = posterior.sample()  # <- cause
    return F.mse_loss(decoder(z), x), encoder.weight


def fixed():
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(7, 4), nn.Linear(2, 7)
    x = torch.randn(5, 7)
    centre, log_width = encoder(x).chunk(2, dim=1)
    posterior = torch.distributions.Normal(centre, log_width.exp())
    entropy = posterior.entropy().mean().item()
    z = posterior.rsample()
    return F.mse_loss(decoder(z), x), encoder.weight
