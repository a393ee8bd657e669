"""Code in another file than the programs that call it."""

import math

import torch


def as_features(h):
    return h.detach().flatten()  # <- helper_in_another_file


def magnitude(h):
    return h.norm().item()  # <- number_through_two_helpers


def rescale(x, size):
    return x / math.sqrt(size + 1)


@torch.no_grad()
def embed(layer, x):
    return layer(x)  # <- decorated_helper


class Meter:
    def __init__(self):
        self.total = 0.0

    def update(self, value):
        self.total += value

    def mean(self, count):
        return self.total / count
