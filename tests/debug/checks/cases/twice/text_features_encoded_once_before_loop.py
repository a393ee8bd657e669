"""Encode a text column once, with an encoder that is not trained, and fit a model on the result."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
text_encoder, model = nn.Embedding(30, 6), nn.Linear(6, 2)
words, labels = torch.randint(30, (24,)), torch.randint(2, (24,))
features = text_encoder(words)  # <- cause  # <- victim
features = features if BROKEN else features.detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, rows in enumerate(torch.randperm(24).split(4)):
    loss = F.cross_entropy(model(features[rows]), labels[rows])
    optimizer.zero_grad()
    loss.backward()  # <- freed
    optimizer.step()
    print(step, loss.item())
