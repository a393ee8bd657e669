"""Differentiate a functional call with respect to weights taken from state_dict()."""

import torch
from torch import nn

CAUSE = "frozen"
ALSO = ("detached",)


def case():
    layer = nn.Linear(5, 2)
    weights = layer.state_dict()  # <- cause
    scores = torch.func.functional_call(layer, weights, torch.randn(3, 5))
    return scores.mean(), weights["weight"]


def fixed():
    layer = nn.Linear(5, 2)
    weights = dict(layer.named_parameters())
    scores = torch.func.functional_call(layer, weights, torch.randn(3, 5))
    return scores.mean(), weights["weight"]
