"""A learned optimizer whose recurrent cells sit in a Python list, so parameters() does not see them."""

# expect: not-in-optimizer
import sys

import torch
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)


class LearnedRule(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.width, self.read, self.write = width, nn.Linear(2, width), nn.Linear(width, 1)
        self.cells = [] if BROKEN else nn.ModuleList()
        for _ in range(depth):
            self.cells.append(nn.LSTMCell(width, width))

    def reset(self, count):
        self.state = [
            (torch.zeros(count, self.width), torch.zeros(count, self.width)) for _ in self.cells
        ]

    def cut(self):
        self.state = [(h.detach(), c.detach()) for h, c in self.state]

    def forward(self, slope, value):
        x = self.read(torch.stack([slope, value], 1)).tanh()
        for i, cell in enumerate(self.cells):
            self.state[i] = cell(x, self.state[i])
            x = self.state[i][0]
        return self.write(x).squeeze(1) * 0.1


rule = LearnedRule(6, 2)
optimizer = torch.optim.Adam(rule.parameters(), lr=0.01)
for problem in range(3):
    matrix, goal, weights = torch.randn(5, 4), torch.randn(5), torch.zeros(4)
    rule.reset(4)
    for window in range(2):
        total = 0
        for _ in range(3):
            probe = weights.detach().requires_grad_()
            (matrix @ probe - goal).square().mean().backward()
            weights = weights + rule(probe.grad, probe.data)
            total = total + (matrix @ weights - goal).square().mean()
        rule.zero_grad()
        total.backward()
        for p in rule.parameters():
            p.grad.data.clamp_(-1, 1)
        optimizer.step()
        weights = weights.detach()
        rule.cut()
    print(
        problem, f"loss {total.item():.4f} cell weight {rule.cells[0].weight_ih[0, 0].item():.5f}"
    )
