"""Class-incremental training with a term that keeps the new net's attention maps near the old net's."""

# as: warning
# expect: no-grad detached
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.ReLU())
        self.heads = nn.ModuleList([nn.Linear(6, 3)])

    def forward(self, x):
        pooled = self.body(x).mean((2, 3))
        return [head(pooled) for head in self.heads]


class Attention:
    def __init__(self, net):
        self.net = net

    def __enter__(self):
        self.handle = self.net.body.register_forward_hook(self.keep)
        return self

    def __exit__(self, *error):
        self.handle.remove()

    def keep(self, module, args, out):
        self.features = out.detach() if BROKEN else out  # <- cause
        out.register_hook(lambda g: setattr(self, "slope", g.detach()))

    def __call__(self, images):
        logits = torch.cat(self.net(images), 1)
        self.net.zero_grad()
        logits.max(1).values.mean().backward(retain_graph=not BROKEN)
        with torch.set_grad_enabled(not BROKEN):  # <- cause
            importance = self.slope.mean((2, 3), keepdim=True)
            return (importance * self.features).sum(1).abs()  # <- cause


def map_distance(a, b):
    return (F.normalize(a.flatten(1)) - F.normalize(b.flatten(1))).abs().sum(1).mean()


def train_task(net, previous, gamma):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for step in range(5):
        images, labels = torch.randn(8, 1, 8, 8), torch.randint(3, (8,))
        with Attention(previous) as look:
            old_map = look(images).detach()
        with torch.no_grad():
            old_logits = previous(images)[0]
        with Attention(net) as look:
            new_map = look(images)
        outputs = net(images)
        keep_logits = F.kl_div(
            outputs[0].log_softmax(1), old_logits.softmax(1), reduction="batchmean"
        )
        keep_maps = map_distance(old_map, new_map)
        loss = F.cross_entropy(outputs[1], labels) + keep_logits + gamma * keep_maps
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 100)
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f} map term has grad: {keep_maps.requires_grad}")


net = Net()
previous = copy.deepcopy(net).eval()
net.heads.append(nn.Linear(6, 3))
train_task(net, previous, gamma=1.0)
