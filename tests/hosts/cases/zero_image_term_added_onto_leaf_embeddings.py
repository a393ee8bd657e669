"""Adapter tuning of a vision-language model: a hook makes the frozen embeddings a leaf, and += writes into it."""

# expect: modified-in-place
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Assistant(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.eyes = nn.Embedding(20, 8).requires_grad_(False), nn.Linear(6, 8)
        self.mixer, self.head = nn.Linear(8, 8), nn.Linear(8, 20)

    def prepare_for_checkpointing(self):
        self.words.register_forward_hook(lambda module, args, out: out.requires_grad_(True))

    def forward(self, ids, image):
        text = self.words(ids)
        if image is not None:
            text = text + self.eyes(image)[:, None]
        elif BROKEN:
            text += 0 * self.eyes(torch.zeros(1, 6)).sum()  # <- cause
        else:
            text = text + 0 * self.eyes(torch.zeros(1, 6)).sum()
        return self.head(self.mixer(text).tanh())


model = Assistant()
model.prepare_for_checkpointing()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
for step in range(6):
    ids, image = torch.randint(20, (2, 6)), None if step % 2 else torch.randn(2, 6)
    loss = F.cross_entropy(model(ids[:, :-1], image).mT, ids[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print({"step": step, "loss": round(loss.item(), 4)})
