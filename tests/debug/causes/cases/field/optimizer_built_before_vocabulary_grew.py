"""Fine-tune with extra tokens added to the embedding table."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "replaced"


def case():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    larger = nn.Embedding(13, 4)  # <- cause
    with torch.no_grad():
        larger.weight[:10] = model[0].weight
    model[0] = larger  # <- cause
    loss = F.cross_entropy(model(torch.tensor([1, 11, 12])), torch.tensor([0, 1, 1]))  # <- cause
    return loss, optimizer.param_groups[0]["params"][0]


def fixed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    larger = nn.Embedding(13, 4)
    with torch.no_grad():
        larger.weight[:10] = model[0].weight
    model[0] = larger
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = F.cross_entropy(model(torch.tensor([1, 11, 12])), torch.tensor([0, 1, 1]))
    return loss, optimizer.param_groups[0]["params"][0]
