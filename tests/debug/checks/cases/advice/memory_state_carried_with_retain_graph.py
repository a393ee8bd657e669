"""A memory network whose state goes from batch to batch, with retain_graph=True to quiet the first error."""

# raises: inplace operation
# expect: modified-in-place
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.key, self.out = nn.LSTMCell(10, 6), nn.Linear(6, 4), nn.Linear(10, 3)

    def blank(self, batch):
        return {
            "h": torch.zeros(batch, 6),
            "c": torch.zeros(batch, 6),
            "read": torch.zeros(batch, 4),
            "slots": torch.rand(batch, 5, 4),
        }

    def forward(self, x, state):
        h, c = self.cell(torch.cat([x, state["read"]], 1), (state["h"], state["c"]))
        key = self.key(h)
        focus = (state["slots"] @ key[..., None]).softmax(1)
        read = (focus * state["slots"]).sum(1)
        slots = state["slots"] + focus * key[:, None]
        return {"h": h, "c": c, "read": read, "slots": slots}, self.out(torch.cat([h, read], 1))


def train(model, loader, optimizer, epoch):
    state = model.blank(loader.batch_size)
    for index, (x, y) in enumerate(loader):
        following, logits = model(x, state)
        loss = nn.CrossEntropyLoss()(logits, y).clone()
        loss.backward(retain_graph=True)
        optimizer.step()  # <- cause
        optimizer.zero_grad()
        state = following if BROKEN else {k: v.detach() for k, v in following.items()}  # <- cause
        print(f"epoch {epoch} [{index}/{len(loader)}] loss {loss.item():.5f}")


model = Reader()
loader = DataLoader(TensorDataset(torch.randn(16, 6), torch.randint(3, (16,))), batch_size=4)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(2):
    train(model, loader, optimizer, epoch)
