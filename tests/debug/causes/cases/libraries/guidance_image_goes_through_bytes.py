"""Steer a latent with an image encoder whose processor first makes 8-bit pictures."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CAUSE = "non-differentiable"
ALSO = ["left-torch"]


def case():
    torch.manual_seed(0)

    def process(image):
        pixels = image.mul(255).to(torch.uint8)  # <- cause
        picture = np.asarray(pixels.permute(1, 2, 0))
        image = torch.tensor(picture[1:7, 1:7] / 255, dtype=torch.float32).permute(2, 0, 1)
        return (image - 0.45) / 0.27

    decoder, encoder = nn.Linear(5, 192), nn.Linear(108, 4)
    latent = torch.randn(5, requires_grad=True)
    image = decoder(latent).sigmoid().view(3, 8, 8)
    embedding = encoder(process(image).flatten())
    return -F.cosine_similarity(embedding, torch.randn(4), dim=0), latent


def fixed():
    torch.manual_seed(0)

    def process(image):
        image = image[:, 1:7, 1:7]
        return (image - 0.45) / 0.27

    decoder, encoder = nn.Linear(5, 192), nn.Linear(108, 4)
    latent = torch.randn(5, requires_grad=True)
    image = decoder(latent).sigmoid().view(3, 8, 8)
    embedding = encoder(process(image).flatten())
    return -F.cosine_similarity(embedding, torch.randn(4), dim=0), latent
