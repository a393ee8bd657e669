"""A long-convolution layer caches a table on first use, which is a sanity validation under inference_mode."""

# expect: autograd-error no-grad
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class LongConv(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.decay, self.mix, self.times = (
            nn.Parameter(torch.rand(channels, 1)),
            nn.Conv1d(channels, channels, 1),
            None,
        )

    def grid(self, length):
        if self.times is None or len(self.times) != length:
            self.times = torch.arange(length) / length  # <- cause
        return self.times

    def forward(self, sound):
        length = sound.shape[-1]
        kernel = torch.exp(-self.decay.exp() * self.grid(length))
        spectrum = torch.fft.rfft(sound, 2 * length) * torch.fft.rfft(kernel, 2 * length)
        return self.mix(torch.fft.irfft(spectrum)[..., :length])


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 1e-2)

    def loss(self):
        sound = torch.randn(2, 3, 16)
        return F.mse_loss(self.model(sound), sound)

    def validate(self):
        with torch.inference_mode() if BROKEN else torch.no_grad():  # <- cause
            print(f"validation {self.loss().item():.4f}")

    def fit(self):
        self.validate()
        for step in range(5):
            loss = self.loss()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            print(step, f"{loss.item():.4f}")
        self.validate()


Trainer(LongConv(3)).fit()
