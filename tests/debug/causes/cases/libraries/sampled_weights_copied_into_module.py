"""Fit a variational posterior by loading each draw of the weights into a network."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "no-grad"
ALSO = ["detached", "replaced"]


def case():
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    centres = {name: nn.Parameter(torch.randn(p.shape)) for name, p in net.named_parameters()}
    draw = {name: torch.distributions.Normal(c, 0.1).rsample() for name, c in centres.items()}
    x = torch.randn(6, 3)
    net.load_state_dict(draw)  # <- cause
    prediction = net(x)
    return F.mse_loss(prediction, torch.randn(6, 2)), centres["weight"]


def fixed():
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    centres = {name: nn.Parameter(torch.randn(p.shape)) for name, p in net.named_parameters()}
    draw = {name: torch.distributions.Normal(c, 0.1).rsample() for name, c in centres.items()}
    x = torch.randn(6, 3)
    prediction = torch.func.functional_call(net, draw, x)
    return F.mse_loss(prediction, torch.randn(6, 2)), centres["weight"]
