"""Nodes whose backward raises, whatever the values."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradwalk
from gradwalk._walk.load import C
from tests.debug.checks.helpers import mlp, the_group, train, watched
from tests.support import ROOT, leaf


def test_the_list_is_that_of_torchs_derivatives_yaml():
    pytest.importorskip("yaml")
    import torchgen
    from torchgen.packaged.autograd.load_derivatives import load_derivatives

    home = Path(torchgen.__file__).parent / "packaged"
    files = (
        "autograd/derivatives.yaml",
        "ATen/native/native_functions.yaml",
        "ATen/native/tags.yaml",
    )
    by_schema, _ = load_derivatives(*(str(home / name) for name in files))
    theirs, ours = {}, {}
    for info in (info for by_key in by_schema.values() for info in by_key.values() if info.op):
        edges = [argument.name for argument in info.args_with_derivatives]
        missing = (d for d in info.derivatives if d.formula.startswith("not_implemented"))
        theirs[info.op] = sorted(edges.index(name) for d in missing for name in d.var_names)
        ours[info.op] = [i for i in range(len(edges)) if C.edges_without_formula(info.op) >> i & 1]
    assert ours == theirs and sum(map(bool, theirs.values())) > 20


@pytest.mark.parametrize(
    "function, op",
    [
        (lambda x: x // 2, "floor_divide()"),
        (lambda x: (x + 1).asinh_(), "asinh_()"),
        (lambda x: (x + 1)[:2].asinh_(), "asinh_()"),
        (lambda x: x.unique(), "unique"),
        (lambda x: torch.igamma(x, x.detach()), "igamma()"),
        (lambda x: torch.geqrf(x[:, None])[0], "geqrf()"),
    ],
)
def test_the_op_and_its_line_are_named(function, op):
    x = leaf()
    with gradwalk.trace():
        y = function(x).sum()
        [finding] = gradwalk.explain(y, x)
    assert finding.status == "unknown" and op in finding.op and gradwalk.reachable(y, x)
    assert finding.line == function.__code__.co_firstlineno
    assert op.rstrip("_()") in gradwalk.explain(y, x).findings[0].op
    with pytest.raises(RuntimeError, match="not implemented"):
        y.backward()


def test_only_an_edge_that_is_asked_for_raises():
    a, b = leaf(), leaf()
    y = torch.igamma(a, b).sum()
    assert gradwalk.explain(y, b).ok and not gradwalk.explain(y, a).ok
    torch.autograd.grad(y, b)


def penalty(q):
    out = F.scaled_dot_product_attention(q, q, q)  # <- cause
    [slope] = torch.autograd.grad(out.sum(), q, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_second_derivative_of_fused_attention(device):
    q = leaf(1, 1, 16, 64, device=device, dtype=torch.bfloat16)
    with gradwalk.trace():
        group = the_group(gradwalk.explain(loss := penalty(q), q), "non-differentiable")
    assert group.line and "SDPBackend.MATH" in group.fix
    assert (
        "attention" in group.findings[0].op
        and "attention" in gradwalk.explain(loss, q).findings[0].op
    )
    with pytest.raises(RuntimeError, match="not implemented"):
        loss.backward()
    with sdpa_kernel(SDPBackend.MATH):
        loss = penalty(q)
    assert gradwalk.explain(loss, q).ok
    loss.backward()


def test_a_backward_that_is_differentiable_only_once():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))

    model = mlp()

    def loss(x):
        y = Once.apply(model(x.requires_grad_())).square().sum()  # <- cause
        [slope] = torch.autograd.grad(y, x, create_graph=True)  # <- cause, by older releases
        return y + slope.square().sum()

    report = watched(lambda: train(model, loss), raises="once_differentiable")
    assert "drop the decorator" in the_group(report, "non-differentiable").fix


@pytest.mark.parametrize("training", [True, False])
def test_cudnns_node_in_eval_mode(training):
    lstm, x = nn.LSTM(3, 2, device="meta"), leaf(5, 1, 3, device="meta")
    h, options = torch.empty(1, 1, 2, device="meta"), (2, 2, 0, 1, False, 0.0, training, False)
    with gradwalk.trace():
        y = torch._cudnn_rnn(x, lstm._flat_weights, 4, None, h, h, *options, [], None)  # <- cause
        report = gradwalk.explain(y[0], x)
    assert report.ok if training else "train()" in the_group(report, "non-differentiable").fix


@pytest.mark.cuda
@pytest.mark.parametrize("order", [1, 2])
def test_a_cudnn_lstm_that_cannot_be_differentiated(order):
    lstm, x = nn.LSTM(3, 2, device="cuda").train(order == 2), leaf(5, 1, 3, device="cuda")

    def loss():
        y = lstm(x)[0].square().sum()  # <- cause
        return y if order == 1 else torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    group = the_group(gradwalk.audit(lstm, loss), "non-differentiable")
    assert group.line and "cudnn.flags(enabled=False)" in group.fix
    with pytest.raises(RuntimeError, match=r"training mode|not implemented"):
        loss().backward()
    with torch.backends.cudnn.flags(enabled=False):
        assert gradwalk.audit(lstm, loss).ok
        loss().backward()


def test_every_node_that_saves_tensors_can_be_read():
    folders = [Path(torch.__file__).parent, Path(sys.prefix)]  # conda's headers lie apart
    headers = (folder / "include/torch/csrc/autograd/generated/Functions.h" for folder in folders)
    header = next(filter(Path.exists, headers))
    structs = re.findall(
        r"struct TORCH_API (\w+) : public \w+ \{(.*?)\n\};", header.read_text(), re.S
    )
    fields = {name: re.findall(r"SavedVariable>? (\w+);", body) for name, body in structs}
    listed = re.findall(r"X\((\w+)\)", (ROOT / "csrc/foreach_nodes.h").read_text())
    known = re.findall(r"X\((\w+)\)", (ROOT / "csrc/saved_variables.cpp").read_text())
    assert len(fields) > 500
    for name, own in fields.items():
        if kind := getattr(torch._C._functions, name, None):
            assert all(hasattr(kind, f"_raw_saved_{field[:-1]}") for field in own), name
        elif own:
            assert name.removeprefix("Foreach") in listed and set(own) <= set(known), name
