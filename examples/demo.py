"""A model that trains without complaint while half of it learns nothing."""

import torch
from torch import Tensor, nn

import gradwalk


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(8, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(self.head(self.encoder(x).detach()))


model = Model()
loss = model(torch.randn(4, 8)).mean()
print(gradwalk.reachable(loss, model))
print(gradwalk.benchmark(loss, model))
