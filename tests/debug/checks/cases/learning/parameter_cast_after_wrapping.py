"""A gate that is wrapped as a Parameter and then cast is never trained."""

# expect: non-leaf not-in-optimizer
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.sound, self.sight = nn.Linear(5, 6).double(), nn.Linear(7, 6).double()
        if BROKEN:
            self.gate = nn.Parameter(torch.ones(6)).double()  # <- cause
        else:
            self.gate = nn.Parameter(torch.ones(6).double())
        self.out = nn.Linear(6, 2).double()

    def forward(self, audio, video):
        return self.out(torch.tanh(self.sound(audio) + self.gate * self.sight(video)))


@torch.no_grad()
def accuracy(net, loader):
    return sum((net(a, v).argmax(1) == y).sum().item() for a, v, y in loader) / len(loader.dataset)


audio, video = torch.randn(32, 5).double(), torch.randn(32, 7).double()
loader = DataLoader(TensorDataset(audio, video, (video[:, 0] > 0).long()), batch_size=8)
net = Fusion()
optimizer = torch.optim.Adam(net.parameters(), lr=0.05)
for epoch in range(3):
    for a, v, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(net(a, v), y).backward()
        optimizer.step()
    print(epoch, accuracy(net, loader), "gate", net.gate.detach().numpy().round(3))
