import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from gradwalk import benchmark
from gradwalk._walk.benchmark import python_walk
from tests.support import engine_reaches, leaf


def test_all_methods_are_timed_and_the_graph_stays_usable():
    layer = nn.Linear(3, 3)
    h = layer(leaf())
    h.retain_grad()
    layer.bias.grad = before = torch.ones(3)
    y, random_state = h.tanh(), torch.get_rng_state()
    timings = benchmark(y, layer)
    assert list(timings.seconds) == ["gradwalk", "autograd.grad", "python walk"]
    assert all(method in str(timings) for method in timings.seconds) and not timings.skipped
    assert h.grad is None and layer.weight.grad is None
    assert layer.bias.grad is before and before.sum() == 3
    assert torch.equal(random_state, torch.get_rng_state())
    y.sum().backward()
    assert h.grad is not None and layer.weight.grad is not None


def test_the_public_query_is_what_is_timed(monkeypatch):
    layer, calls = nn.Linear(3, 3), []
    y = layer(leaf())
    monkeypatch.setattr(
        "gradwalk._walk.benchmark.reachable", lambda *arguments: calls.append(arguments)
    )
    benchmark(y, layer)
    assert calls and all(outputs is y and inputs is layer for outputs, inputs in calls)


def test_iterators_last_for_every_run():
    layer = nn.Linear(3, 3)
    assert not benchmark(iter([layer(leaf())]), layer.named_parameters()).skipped


@pytest.mark.filterwarnings("error::gradwalk.HiddenGraphWarning")
def test_a_hidden_graph_gives_no_warning():
    layer = nn.Linear(3, 3)
    assert "gradwalk" in benchmark(checkpoint(layer, leaf(), use_reentrant=True), layer).seconds


def test_gradient_edges_are_timed_too():
    x = leaf()
    y = x.exp()
    assert not benchmark(get_gradient_edge(y), get_gradient_edge(x)).skipped


def test_the_python_walk_is_left_out_on_a_deep_graph():
    y = x = leaf()
    for _ in range(20_000):
        y = y.neg()
    timings = benchmark(y, x)
    assert "crash" in timings.skipped["python walk"] and "python walk" not in timings.seconds
    assert "20,000 edges deep" in str(timings)


def freed(x):
    y = x.exp().sum()
    y.backward()
    return y


@pytest.mark.parametrize(
    ("forward", "device", "reason"),
    [
        (freed, "cpu", "freed"),
        (lambda x: checkpoint(torch.exp, x, use_reentrant=True), "cpu", "reentrant"),
        (torch.exp, "meta", "no values"),
        (lambda x: x // 2, "cpu", "not implemented"),
        (torch.Tensor.detach, "cpu", "no output requires grad"),
    ],
)
def test_the_engine_is_skipped_with_a_reason(forward, device, reason):
    x = leaf(device=device)
    assert reason in benchmark(forward(x), x).skipped["autograd.grad"]


def test_the_baseline_walk_is_right():
    x = leaf(2, 2)
    rows = x.unbind()
    inputs = [x, *rows, leaf(), torch.ones(1)]
    y = rows[1].exp()
    assert python_walk([y], inputs) == engine_reaches(y, inputs)
    assert python_walk([x], inputs) == engine_reaches(x, inputs)
    assert python_walk([y], [get_gradient_edge(x), y]) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_row_of_the_gpu_tables(device):
    from benchmarks import gpu

    *_, anomaly, traced, ours, engines = cells = gpu.row(
        functools.partial(gpu.lstm, 2, 2), device, 3, pairs=1
    )
    assert len(cells) == 8 and anomaly.endswith("x") and traced.endswith("x")
    assert ours.endswith(" ms") and engines.endswith(" ms")


@pytest.mark.slow
def test_the_simulated_ranks_are_judged_and_share_most_of_their_logs():
    pytest.importorskip("transformers")
    from benchmarks import loops, measure

    own, common, _ = measure.isolated(loops.merge_of_ranks, 4)
    assert 0 < own < common
