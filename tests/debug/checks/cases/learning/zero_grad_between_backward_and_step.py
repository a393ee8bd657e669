"""A loop with warm-up that clears the gradients after backward and before the step."""

# expect: not-in-optimizer no-update
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
x = torch.randn(32, 6)
loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=8)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 4))


@torch.no_grad()
def evaluate():
    model.eval()
    return sum(F.cross_entropy(model(a), b).item() for a, b in loader) / len(loader)


for epoch in range(3):
    model.train()
    for a, b in loader:
        loss = F.cross_entropy(model(a), b)
        if not BROKEN:
            optimizer.zero_grad()
        loss.backward()
        if BROKEN:
            optimizer.zero_grad()  # <- cause
        optimizer.step()
        schedule.step()
    print(epoch, f"lr {schedule.get_last_lr()[0]:.4f} loss {evaluate():.5f}")
