"""A model that trains without complaint while its encoder learns nothing."""

import torch
from torch import Tensor, nn

import gradwalk


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
        self.head = nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.encoder(x)
        self.spread = features.detach().std()  # for the log, and harmless
        return torch.tanh(self.head(features.detach()))


model = Model()
print(gradwalk.audit(model, lambda: model(torch.randn(8, 64)).mean()))
