"""Compute a MAML meta-gradient while adapting a copy of the model to each task."""

import copy

import torch
from torch import nn

CAUSE = "replaced"
ALSO = ("rewrapped",)


def case():
    torch.manual_seed(0)
    meta = nn.Linear(3, 1)
    support, query = torch.randn(6, 3), torch.randn(4, 3)
    with torch.no_grad():
        unadapted = (meta(query) - 2).pow(2).mean().item()
    learner = copy.deepcopy(meta)  # <- cause
    names, weights = zip(*learner.named_parameters())
    grads = torch.autograd.grad((learner(support) - 2).pow(2).mean(), weights, create_graph=True)
    fast = {n: w - 0.1 * g for n, w, g in zip(names, weights, grads)}
    prediction = torch.func.functional_call(learner, fast, (query,))
    return (prediction - 2).pow(2).mean(), meta.weight


def fixed():
    torch.manual_seed(0)
    meta = nn.Linear(3, 1)
    support, query = torch.randn(6, 3), torch.randn(4, 3)
    with torch.no_grad():
        unadapted = (meta(query) - 2).pow(2).mean().item()
    learner = meta
    names, weights = zip(*learner.named_parameters())
    grads = torch.autograd.grad((learner(support) - 2).pow(2).mean(), weights, create_graph=True)
    fast = {n: w - 0.1 * g for n, w, g in zip(names, weights, grads)}
    prediction = torch.func.functional_call(learner, fast, (query,))
    return (prediction - 2).pow(2).mean(), meta.weight
