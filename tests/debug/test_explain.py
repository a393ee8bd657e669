import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import explain
from tests.support import leaf


def only(output, wanted, **options):
    [finding] = explain(output, wanted, **options).findings
    return finding


class DropsSecond(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def test_findings_follow_the_inputs_and_answer_to_each_name():
    a, b = leaf(), leaf()
    assert [f.name for f in explain(a.exp(), [b, a]).findings] == ["inputs[0]", "inputs[1]"]
    report = explain(a.exp(), {"first": a, "other": b, "again": a})
    assert [f.name for f in report.findings] == ["first", "other"]
    assert report["again"] is report["first"] and report["first"].ok and not report
    with pytest.raises(KeyError, match="Did you mean 'other'"):
        report["others"]


def test_what_the_graph_alone_proves():
    x = leaf(2, 2)
    h = x.exp()
    inputs = {"x": x, "frozen": torch.ones(1), "row": x[0], "h": h, "apart": leaf()}
    report = explain(h.sum(), inputs)
    causes = [None, "frozen", "derived-input", "non-leaf", "undetermined"]
    assert [finding.cause for finding in report.findings] == causes
    assert "uses x in its place" in report["row"].message
    assert "with gradwalk.trace()" in report["apart"].fix and report["h"].ok
    h.retain_grad()
    assert only(h.sum(), h).cause is None


@pytest.mark.parametrize("flat", [torch.sign, torch.round, lambda x: x[:, None].softmax(1)])
def test_zero_gradient_needs_a_zeroing_op_on_every_path(flat):
    x = leaf()
    assert not torch.autograd.grad(flat(x), x, torch.randn_like(flat(x)))[0].any()
    assert only(flat(x), x).cause == "zero-gradient"
    assert only(flat(x).sum() + x.sum(), x).ok


def test_a_custom_function_is_named_and_verify_looks_inside():
    a, b = leaf(), leaf()
    with gradwalk.trace() as trace:
        y = DropsSecond.apply(a, b)
    assert only(y, b).ok and "DropsSecond" in only(y, b).message and not only(y, b).verified
    assert "DropsSecond" not in only(y + b, b).message
    finding = only(y, b, verify=True, trace=trace)
    assert (finding.status, finding.verified) == ("unreachable", True)
    assert "DropsSecond.apply(a, b)" in finding.message and only(y, a, verify=True).ok


def test_a_compiled_region_is_named():
    a, b = leaf(), leaf()
    y = torch.compile(lambda a, b: a * b.detach(), backend="aot_eager")(a, b)
    assert "compiled region" in only(y, a).message


def test_a_cut_in_a_compiled_region_is_not_put_down_to_grad_mode():
    x = leaf()
    with gradwalk.trace():
        y = torch.compile(lambda a: a.exp().detach() * 2, backend="aot_eager")(x)
        assert only(y, x).cause == "detached" and "a.exp().detach()" in only(y, x).message


def test_tracing_causes_no_recompilation_and_no_wrong_cause():
    graphs, spare = [], leaf()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def function(a):
        with torch.no_grad():
            scale = a.data.sum()
        return a * scale

    x = leaf()
    with gradwalk.trace():
        assert only(function(x), spare).cause in ("unused", "undetermined")
    assert torch.equal(function(x), x * x.sum()) and len(graphs) == 1


def test_a_node_that_would_raise_is_named():
    x = leaf()
    finding = only(x // 2, x, verify=True)
    assert "NotImplemented" in finding.message and not finding.ok and not finding.verified
    with pytest.raises(RuntimeError, match="not implemented"):
        (x // 2).sum().backward()


def test_a_reentrant_checkpoint_makes_an_untraced_answer_unknown():
    layer = nn.Linear(3, 3)
    finding = only(checkpoint(layer, leaf(), use_reentrant=True), layer.weight, verify=True)
    assert (finding.status, finding.ok, finding.verified) == ("unknown", False, False)
    assert "reentrant checkpoint" in finding.message and "Not verified" in finding.message


def test_verify_is_not_fooled_by_normalisation_and_leaves_no_mark():
    x = leaf()
    h = x.exp()
    h.retain_grad()
    y, state = nn.functional.layer_norm(h.softmax(0), (3,)), torch.get_rng_state()
    assert only(y, x, verify=True).ok
    assert only(y * 0, x, verify=True).cause == "zero-gradient"
    assert x.grad is None and h.grad is None and torch.equal(state, torch.get_rng_state())
    y[0].backward()
    assert h.grad is not None


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: (-x).relu(),
        lambda x: x - x,
        lambda x: torch.where(x > -1, leaf(), x),
        lambda x: nn.functional.linear(x[None], torch.zeros(3, 3), leaf()),
        lambda x: x * (-leaf()).relu(),
    ],
)
def test_zeros_that_no_step_will_end_are_failures(forward):
    x = leaf()
    assert only(forward(x), x).ok
    assert only(forward(x), x, verify=True).cause == "zero-gradient"


def test_a_zero_factor_that_learns_is_only_a_note():
    down, up = leaf(3, 2), torch.zeros(2, 3, requires_grad=True)
    report = explain(torch.ones(1, 3) @ down @ up, {"down": down, "up": up}, verify=True)
    assert report.ok and "zero for now" in report["down"].message


def test_a_cut_in_a_library_gives_both_frames(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "some_library.py").write_text("def stop(x):\n    return x.detach()\n")
    monkeypatch.syspath_prepend(packages)
    import some_library

    x = leaf()
    with gradwalk.trace():
        finding = only(some_library.stop(x) * 2, x)
    assert finding.file == __file__ and "inside some_library.py:2 in stop" in finding.message


def test_the_running_module_and_the_parameters_name_are_given():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).detach())

    net = Net(nn.Linear(3, 3), nn.Linear(3, 3))
    with gradwalk.trace():
        message = only(net(torch.ones(3)), net[0].weight).message
    assert "Net.0.weight" in message and "while Net ran" in message


def test_a_stale_reference_from_before_the_trace():
    class Cached(nn.Linear):
        def forward(self, x):
            return self.weights[0] @ x

    layer = Cached(3, 3)
    layer.weights = [layer.weight]
    layer.weight = nn.Parameter(torch.eye(3))
    with gradwalk.trace():
        finding = only(layer(torch.ones(3)), layer.weight)
    assert finding.cause == "replaced" and "weights.0" in finding.message


def test_without_source_a_changed_number_is_undetermined_not_a_dead_end():
    scope = {"x": leaf(), "w": leaf()}
    with gradwalk.trace():
        exec("n = x.sum().item()\nn = n + 1\nchanged = w * n", scope)
        assert only(scope["changed"], scope["x"]).cause == "undetermined"
        exec("n = x.sum().item()\nsame = w * n", scope)
        assert only(scope["same"], scope["x"]).cause == "left-torch"
