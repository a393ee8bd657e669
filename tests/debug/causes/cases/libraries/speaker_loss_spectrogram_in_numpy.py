"""Train a vocoder to match a speaker, with an encoder that makes its own spectrogram."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "left-torch"
ALSO = ["detached"]


def case():
    torch.manual_seed(0)
    vocoder, encoder = nn.Linear(6, 64), nn.Linear(9, 4)

    def embed(wave):
        frames = wave.detach().cpu().numpy().reshape(-1, 16)  # <- cause
        spectrum = np.abs(np.fft.rfft(frames * np.hanning(16)))
        features = torch.from_numpy(np.log1p(spectrum).astype(np.float32))
        return F.normalize(encoder(features).mean(0), dim=0)

    voice, reference = embed(vocoder(torch.randn(6)).tanh()), embed(torch.randn(64))
    return 1 - voice @ reference, vocoder.weight


def fixed():
    torch.manual_seed(0)
    vocoder, encoder = nn.Linear(6, 64), nn.Linear(9, 4)

    def embed(wave):
        frames = wave.reshape(-1, 16)
        features = torch.fft.rfft(frames * torch.hann_window(16)).abs().log1p()
        return F.normalize(encoder(features).mean(0), dim=0)

    voice, reference = embed(vocoder(torch.randn(6)).tanh()), embed(torch.randn(64))
    return 1 - voice @ reference, vocoder.weight
