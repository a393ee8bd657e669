"""A line break, a name or code that never runs changes no verdict."""

import ctypes

import torch
from torch import nn

import gradwalk

X = torch.ones(8, 4)


def test_a_comparison_beside_a_kernels_arguments():
    model, head = nn.Linear(4, 4), nn.Linear(4, 1)

    def kernel(target, source, size, is_matrix):
        ctypes.memmove(target, source, size)

    def loss():
        h, out = model(X), torch.empty(8, 4)
        kernel(out.data_ptr(), h.data_ptr(), h.nbytes, h.dim() == 2)
        return head(out).sum()

    assert gradwalk.audit(model, loss)["weight"].cause == "left-torch"


def test_an_unused_function_of_the_same_name():
    model, kept = nn.Linear(4, 4), []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kept.append(x.exp())
            return x * 2

    used = Scale

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(x)

    report = gradwalk.audit(model, lambda: (used.apply(model(X)), kept.pop().sum())[1])
    assert report["weight"].cause == "no-grad"


def test_layers_whose_names_have_leading_zeros():
    heads = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("001", "002", "003", "010")})
    report = gradwalk.audit(heads, lambda: heads["010"](X).sum())
    assert "001" in str(report) and "001" in report.to_html()


def test_a_module_without_a_forward():
    class Algorithm(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

    algorithm = Algorithm()
    report = gradwalk.audit(algorithm, lambda: algorithm.used(X).sum())
    assert report["spare.weight"].cause == "unused" and "module.py" not in str(report)
