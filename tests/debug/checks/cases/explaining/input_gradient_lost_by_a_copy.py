"""Take a recurrent net's Jacobian by its input, which forward copies. Every parameter gets a gradient."""

# expect: rewrapped
# as: either
import sys
import warnings

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
warnings.simplefilter("ignore")
torch.manual_seed(0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.again, self.leave = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, signal):
        signal = torch.tensor(signal, dtype=torch.float32) if BROKEN else signal.float()  # <- cause
        state = torch.zeros(len(signal), 4)
        for _ in range(2):
            state = (self.enter(signal) + self.again(state)).tanh()
        return self.leave(state)


net, probe = Recurrent(), torch.rand(5, 3, requires_grad=True)
actions = net(probe)
actions.backward(torch.ones_like(actions))
print("no Jacobian" if probe.grad is None else probe.grad.shape)
