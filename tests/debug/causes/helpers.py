"""Code in another file than the programs that call it."""

import ctypes
import math
import os
import sysconfig

import numpy as np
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


def _in_a_library(source):
    """A function whose frames look like those of an installed package."""
    scope = {"ctypes": ctypes, "np": np}
    exec(compile(source, os.path.join(sysconfig.get_path("purelib"), "kernels.py"), "exec"), scope)
    return scope["function"]


launch = _in_a_library("""
def function(*tensors):
    source, target = (tensor.data_ptr() for tensor in tensors)
    ctypes.memmove(target, source, tensors[0].nbytes)
""")
as_array = _in_a_library("""
def function(tensor):
    pointer = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tuple(tensor.shape)).copy()
""")
