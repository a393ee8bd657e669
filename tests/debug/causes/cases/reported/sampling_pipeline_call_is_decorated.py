"""Attribute a generated image to its prompt embedding through a ready-made sampling pipeline."""

import torch
from torch import nn

CAUSE = "no-grad"


def case():
    torch.manual_seed(0)

    class Pipeline:
        def __init__(self):
            self.denoiser, self.decoder = nn.Linear(8, 4), nn.Linear(4, 6)

        @torch.no_grad()  # <- cause
        def __call__(self, prompt):
            latent = torch.randn(1, 4)
            for _ in range(3):
                latent = latent - 0.3 * self.denoiser(torch.cat([latent, prompt], 1))  # <- cause
            return self.decoder(latent).sigmoid()

    pipe, prompt = Pipeline(), torch.randn(1, 4, requires_grad=True)
    image = pipe(prompt)  # <- cause
    return image.mean(), prompt


def fixed():
    torch.manual_seed(0)

    class Pipeline:
        def __init__(self):
            self.denoiser, self.decoder = nn.Linear(8, 4), nn.Linear(4, 6)

        @torch.no_grad()
        def __call__(self, prompt):
            latent = torch.randn(1, 4)
            for _ in range(3):
                latent = latent - 0.3 * self.denoiser(torch.cat([latent, prompt], 1))
            return self.decoder(latent).sigmoid()

    pipe, prompt = Pipeline(), torch.randn(1, 4, requires_grad=True)
    image = Pipeline.__call__.__wrapped__(pipe, prompt)
    return image.mean(), prompt
