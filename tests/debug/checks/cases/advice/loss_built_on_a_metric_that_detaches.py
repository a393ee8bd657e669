"""A loss calls a metric whose entry point rightly detaches; the call is the fault."""

# as: warning
# expect: detached
import sys

import torch

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Agreement:
    def __call__(self, guess, truth):
        return self.formula(guess.detach(), truth)  # <- cause

    def formula(self, guess, truth):
        return torch.cosine_similarity(guess, truth).mean()


def disagreement(guess, truth):
    return 1 - (Agreement() if BROKEN else Agreement().formula)(guess, truth)


net = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(net.parameters())
for step in range(6):
    x = torch.randn(8, 4)
    y = net(x)
    optimizer.zero_grad()
    ((y - x).abs().mean() + disagreement(y, x)).backward()
    optimizer.step()
