"""Load one adapter for inference and a second one to train."""

import torch
from torch import nn

CAUSE = "frozen"


def case():
    torch.manual_seed(0)
    base, adapters = nn.Linear(4, 4), nn.ModuleDict()
    saved = nn.Linear(4, 4).state_dict()

    def load(name, trainable):
        adapters[name] = nn.Linear(4, 4)
        adapters[name].load_state_dict(saved)
        active = next(iter(adapters))  # <- cause
        for key, parameter in adapters.named_parameters():
            parameter.requires_grad = trainable and key.startswith(active)  # <- cause

    load("style", trainable=False)
    load("task", trainable=True)  # <- cause
    x = torch.randn(5, 4)
    y = base(x) + sum(adapter(x) for adapter in adapters.values())
    return y.square().mean(), adapters["task"].weight


def fixed():
    torch.manual_seed(0)
    base, adapters = nn.Linear(4, 4), nn.ModuleDict()
    saved = nn.Linear(4, 4).state_dict()

    def load(name, trainable):
        adapters[name] = nn.Linear(4, 4)
        adapters[name].load_state_dict(saved)
        active = name
        for key, parameter in adapters.named_parameters():
            parameter.requires_grad = trainable and key.startswith(active)

    load("style", trainable=False)
    load("task", trainable=True)
    x = torch.randn(5, 4)
    y = base(x) + sum(adapter(x) for adapter in adapters.values())
    return y.square().mean(), adapters["task"].weight
