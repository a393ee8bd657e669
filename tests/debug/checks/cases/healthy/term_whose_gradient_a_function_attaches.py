"""A penalty is solved under no_grad, and a Function attaches its exact gradient; the term does train the model."""

import torch
from torch import nn

torch.manual_seed(0)


class Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, value, slope):
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.saved_tensors[0], None, None


def largest_gap(scores):
    with torch.no_grad():
        slope = (scores == scores.max()).float() - (scores == scores.min()).float()
        value = (slope * scores).sum()
    return Known.apply(scores, value, slope)


model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(6):
    x = torch.randn(16, 4)
    scores = model(x)[:, 0]
    loss = (scores - x[:, 0]).square().mean() + 0.1 * largest_gap(scores)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f}")
