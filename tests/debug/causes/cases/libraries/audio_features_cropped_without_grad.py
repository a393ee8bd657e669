"""Use a pretrained audio embedding as the loss of a synthesiser."""

import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)
    synth, encoder = nn.Linear(4, 40), nn.Linear(48, 5).requires_grad_(False)

    def features(wave):
        with torch.no_grad():  # <- cause
            padded = F.pad(wave[:32], (0, 16))  # <- cause
        return {"waveform": padded, "longer": torch.tensor([len(wave) > 32])}

    batch = [features(wave) for wave in synth(torch.randn(3, 4)).tanh()]
    embeddings = encoder(torch.stack([item["waveform"] for item in batch]))
    return F.mse_loss(embeddings, torch.randn(3, 5)), synth.weight


def fixed():
    torch.manual_seed(0)
    synth, encoder = nn.Linear(4, 40), nn.Linear(48, 5).requires_grad_(False)

    def features(wave):
        with torch.set_grad_enabled(wave.requires_grad):
            padded = F.pad(wave[:32], (0, 16))
        return {"waveform": padded, "longer": torch.tensor([len(wave) > 32])}

    batch = [features(wave) for wave in synth(torch.randn(3, 4)).tanh()]
    embeddings = encoder(torch.stack([item["waveform"] for item in batch]))
    return F.mse_loss(embeddings, torch.randn(3, 5)), synth.weight
