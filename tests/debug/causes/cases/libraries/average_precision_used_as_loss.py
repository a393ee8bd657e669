"""Train a ranker on a metric that is computed from the order of its scores."""

import torch
from torch import nn

CAUSE = "non-differentiable"


def case():
    torch.manual_seed(0)

    def average_precision(scores, labels):
        order = scores.argsort(descending=True)  # <- cause
        hits = labels[order]
        precision = hits.cumsum(0) / torch.arange(1, len(hits) + 1)
        return (precision * hits).sum() / hits.sum()

    ranker, labels = nn.Linear(5, 1), torch.tensor([1.0, 0, 0, 1, 0, 1, 0, 0])
    scores = ranker(torch.randn(8, 5)).squeeze(1).sigmoid()
    return 1 - average_precision(scores, labels), ranker.weight


def fixed():
    torch.manual_seed(0)

    def average_precision(scores, labels):
        ahead = torch.sigmoid(scores[None] - scores[:, None])
        hits = labels
        precision = (0.5 + ahead @ labels) / (0.5 + ahead.sum(1))
        return (precision * hits).sum() / hits.sum()

    ranker, labels = nn.Linear(5, 1), torch.tensor([1.0, 0, 0, 1, 0, 1, 0, 0])
    scores = ranker(torch.randn(8, 5)).squeeze(1).sigmoid()
    return 1 - average_precision(scores, labels), ranker.weight
