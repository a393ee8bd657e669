"""cuDNN's nodes on meta tensors, and tests that run on the CPU and, where there is one, a GPU.

They need no install step: `python -m pytest tests/test_devices.py -m cuda` from a checkout.
"""

import pytest
import torch
from torch import nn
from torch.func import functional_call

from gradwalk import audit, leaves, path, reachable, stats
from tests.support import engine_reaches, failures, leaf

RNNS = {
    "lstm": (nn.LSTM, {}),
    "layers": (nn.LSTM, {"num_layers": 3}),
    "bidirectional": (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    "projections": (nn.LSTM, {"proj_size": 2}),
    "gru": (nn.GRU, {"num_layers": 2}),
}


@pytest.fixture(params=RNNS)
def make_rnn(request):
    kind, options = RNNS[request.param]
    return lambda device: kind(3, 4, device=device, **options)


class CudnnOnMeta(nn.Module):
    """Calls the op that nn.LSTM and nn.GRU call on a GPU."""

    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        rnn, is_lstm = self.rnn, isinstance(self.rnn, nn.LSTM)
        rows = rnn.num_layers * (1 + rnn.bidirectional)
        self.h = leaf(rows, 1, rnn.proj_size or 4, device="meta")
        self.c = leaf(rows, 1, 4, device="meta") if is_lstm else None
        weights = [getattr(rnn, name) for name in rnn._flat_weights_names]
        shape = (2 if is_lstm else 3, 4, rnn.proj_size, rnn.num_layers)
        options = (False, 0.0, True, rnn.bidirectional, [], None)
        stride = len(weights) // rows
        return torch._cudnn_rnn(x, weights, stride, None, self.h, self.c, *shape, *options)[0]


def test_cudnn_node_reaches_input_state_and_every_weight(make_rnn):
    model, x = CudnnOnMeta(make_rnn("meta")), leaf(5, 1, 3, device="meta")
    y = model(x)
    assert stats(y).ops["CudnnRnnBackward0"] == 1
    expected = [t for t in (x, model.h, model.c, *model.parameters()) if t is not None]
    assert reachable(y, expected).all()
    assert sorted(map(id, leaves(y))) == sorted(map(id, expected))
    assert not reachable(y, make_rnn("meta")).any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_flatten_parameters_is_no_use_of_an_rnn(device):
    model = nn.ModuleDict({"head": nn.Linear(3, 1), "rnn": nn.LSTM(3, 4)}).to(device)

    def loss():
        model.rnn.flatten_parameters()
        if device == "cpu":  # where that does nothing, so its op is called as a GPU would
            with torch.no_grad():
                torch._cudnn_rnn_flatten_weight(
                    model.rnn._flat_weights, 4, 3, 2, 4, 0, 1, False, False
                )
        return model.head(torch.ones(3, device=device))

    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_cudnn_rnn_flatten_weight", lambda weights, *_: torch.zeros(1), "CPU")
        report = audit(model, loss)
    assert failures(report) == {f"rnn.{name}": "unused" for name in model.rnn._flat_weights_names}


def test_cudnn_node_with_substituted_weights(make_rnn):
    model = CudnnOnMeta(make_rnn("meta"))
    fast = {name: torch.empty_like(p).requires_grad_() for name, p in model.named_parameters()}
    y = functional_call(model, fast, torch.empty(5, 1, 3, device="meta"))
    assert reachable(y, fast).all() and not reachable(y, model).any()


def test_cudnn_node_with_a_frozen_weight(make_rnn):
    model = CudnnOnMeta(make_rnn("meta"))
    model.rnn.weight_hh_l0.requires_grad_(False)
    answers = reachable(model(torch.empty(5, 1, 3, device="meta")), model)
    assert [name for name, hit in answers.items() if not hit] == ["rnn.weight_hh_l0"]


def agrees(outputs, inputs):
    """The answers, once they are known to be the engine's."""
    inputs = list(inputs)
    answers = reachable(outputs, inputs)
    assert answers == engine_reaches(outputs, inputs)
    return answers


def test_flattened_weights(make_rnn, device):
    rnn, x = make_rnn(device), leaf(5, 2, 3, device=device)
    rnn.flatten_parameters()
    rnn.bias_ih_l0.requires_grad_(False)
    y, _ = rnn(x)
    assert ("CudnnRnnBackward0" in stats(y).ops) == (device == "cuda")
    assert agrees(y, [x, *rnn.parameters(), leaf(device=device)]).count(False) == 2


def test_packed_sequences(make_rnn, device):
    rnn, sequences = make_rnn(device), [leaf(n, 3, device=device) for n in (4, 2, 1)]
    result = rnn(nn.utils.rnn.pack_sequence([*sequences[:2], sequences[2].detach()]))
    assert agrees(result[0].data, sequences) == [True, True, False]
    assert reachable(result, rnn).all()


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_functional_call(make_rnn, device):
    rnn = make_rnn(device)
    fast = {name: p.detach().clone().requires_grad_() for name, p in rnn.named_parameters()}
    y, _ = functional_call(rnn, fast, torch.rand(5, 2, 3, device=device))
    assert agrees(y, fast.values()).all() and not agrees(y, rnn.parameters()).any()


def test_a_graph_across_devices(device):
    here, there, cut = leaf(), leaf(device=device), leaf()
    y = (here.to(device) * there + cut.to(device).detach()).cpu()
    assert agrees(y, [here, there, cut]) == [True, True, False]


def test_autocast(device):
    layers = nn.ModuleList(nn.Linear(3, 3, device=device) for _ in range(2))
    with torch.autocast(device, dtype=torch.bfloat16):
        y = layers[0](layers[0](torch.rand(2, 3, device=device)))
        layers[1](y)
    assert agrees(y, layers.parameters()) == [True, True, False, False]


def test_side_streams(device):
    backend = getattr(torch, device)
    x, aside, stream = leaf(device=device), leaf(device=device), backend.Stream()
    stream.wait_stream(backend.current_stream())
    with backend.stream(stream):
        h, _dropped = x.exp(), aside.exp()
    backend.current_stream().wait_stream(stream)
    assert agrees(h.sum(), [x, h, aside]) == [True, True, False]


@pytest.mark.cuda
def test_a_query_neither_synchronises_nor_allocates():
    rnn, x = nn.LSTM(3, 4, device="cuda"), leaf(5, 2, 3, device="cuda")
    y, _ = rnn(x)
    reachable(y, x)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(4_000_000_000)  # about two seconds of work that a synchronise would wait out
    pending = torch.cuda.Event()
    pending.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert reachable(y, rnn).all() and leaves(y) and path(y, x) and stats(y).nodes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not pending.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
