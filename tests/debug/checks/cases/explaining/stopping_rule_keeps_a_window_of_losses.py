"""An early-stopping object, passed as a bound method, joins each loss onto its window."""

# expect: kept-graph
# as: warning
import sys

import torch

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class Plateau:
    window = None

    def reached(self, value):
        value = value[None]
        self.window = (
            value if self.window is None else torch.cat([self.window[-19:], value])
        )  # <- cause
        return len(self.window) == 20 and self.window.std() < 1e-6


def minimize(closure, parameters, should_stop):
    optimizer = torch.optim.Adam(parameters)
    for step in range(8):
        optimizer.zero_grad()
        value = closure()
        value.backward()
        if should_stop(value if BROKEN else value.detach()):  # <- cause
            break
        optimizer.step()
    print("the window has a graph:", should_stop.__self__.window.grad_fn is not None)


net, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
minimize(lambda: net(x).square().mean(), net.parameters(), Plateau().reached)
