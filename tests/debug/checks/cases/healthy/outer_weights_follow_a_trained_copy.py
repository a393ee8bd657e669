"""A learner's base class builds an optimizer, and the subclass moves the weights towards a trained copy instead."""

import copy

import torch
from torch import nn


class Learner:
    def __init__(self):
        self.network = nn.Linear(3, 1)
        self.optimizer = torch.optim.Adam(self.network.parameters())


class MetaLearner(Learner):
    def update(self, tasks):
        inner = copy.deepcopy(self.network)
        optimizer = torch.optim.SGD(inner.parameters(), lr=0.1)
        for x in tasks:
            loss = (inner(x) - x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            for outer, trained in zip(self.network.parameters(), inner.parameters()):
                outer.lerp_(trained, 0.5)
        return loss.item()


torch.manual_seed(0)
learner = MetaLearner()
for step in range(15):
    print(
        step, f"{learner.update(torch.randn(3, 8, 3)):.4f}", f"{learner.network.weight[0, 0]:.3f}"
    )
