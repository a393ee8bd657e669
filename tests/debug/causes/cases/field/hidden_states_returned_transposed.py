"""Attribute a prediction to the per-layer hidden states that an encoder returns."""

import torch
from torch import nn

CAUSE = "derived-input"


def case():
    torch.manual_seed(0)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
            self.head = nn.Linear(6, 2)

        def forward(self, x):
            h, states = x.transpose(0, 1), []
            for block in self.blocks:
                h = torch.tanh(block(h))
                states.append(h.transpose(0, 1))  # <- cause
            return self.head(h.mean(0)), states

    logits, states = Encoder()(torch.randn(2, 7, 6))
    label = logits.argmax(-1).tolist()
    return logits[:, 0], states[1]


def fixed():
    torch.manual_seed(0)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
            self.head = nn.Linear(6, 2)

        def forward(self, x):
            h, states = x.transpose(0, 1), []
            for block in self.blocks:
                h = torch.tanh(block(h))
                states.append(h.transpose(0, 1))
                h = states[-1].transpose(0, 1)
            return self.head(h.mean(0)), states

    logits, states = Encoder()(torch.randn(2, 7, 6))
    label = logits.argmax(-1).tolist()
    return logits[:, 0], states[1]
