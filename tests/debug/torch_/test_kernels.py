"""Real kernels outside torch. Those by ctypes are in diagnosis/test_programs.py."""

import pytest
import torch
from torch import nn

from gradwalk import audit
from tests.support import assert_agrees_with_backward, blamed_lines, failures


def check(launch, device):
    """The bare launch is a cut, and inside a Function it is none."""

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: launch(h))
        backward = staticmethod(lambda ctx, grad: grad * 2)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device), torch.ones(4).to(device)
    assert torch.equal(launch(x), x * 2)
    for double, cut in ((launch, ["0.weight", "0.bias"]), (Double.apply, [])):

        def loss(double=double):
            return model[1](double(model[0](x))).sum()

        report = audit(model, loss)
        assert failures(report) == dict.fromkeys(cut, "left-torch"), report
        assert ["# <-" in line for line in blamed_lines(report)] == [True] * bool(cut), report
        assert ("autograd.Function" in str(report)) == bool(cut)
        assert_agrees_with_backward(report, model, loss())


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_triton(where, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(where == "cpu")))
    triton = pytest.importorskip("triton")
    monkeypatch.setitem(globals(), "tl", triton.language)

    @triton.jit
    def double(source, target):
        index = tl.arange(0, 4)  # noqa: F821
        tl.store(target + index, tl.load(source + index) * 2)  # noqa: F821

    def launch(h):
        doubled = torch.empty_like(h)
        double[(1,)](h, doubled)  # <-
        return doubled

    check(launch, where)


@pytest.mark.cuda
def test_cupy():
    source = (
        'extern "C" __global__ void f(float* a, float* b) { b[threadIdx.x] = 2 * a[threadIdx.x]; }'
    )
    double = pytest.importorskip("cupy").RawKernel(source, "f")

    def launch(h):
        doubled = torch.empty_like(h)
        double((1,), (4,), (h.data_ptr(), doubled.data_ptr()))  # <-
        return doubled

    check(launch, "cuda")


@pytest.mark.cuda
def test_a_round_trip_through_a_cupy_array():
    cupy = pytest.importorskip("cupy")

    def launch(h):
        return torch.as_tensor(cupy.asarray(h.detach()) * 2, device="cuda")  # <-

    check(launch, "cuda")
