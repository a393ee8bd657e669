"""Cuts inside torch.compile's regions. The engine, on the eager code, is the oracle."""

import copy

import pytest
import torch
import torch._dynamo
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import audit, watch
from gradwalk._debug.torch_ import regions
from tests.support import assert_agrees_with_backward, blamed_lines, failures, leaf

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 12).view(4, 3)
FORWARDS = []


@pytest.fixture(autouse=True)
def _cold():
    torch._dynamo.reset()


def forward(cause, breaks=False):
    """`first` is the layer at fault, and `# <-` marks the line to blame."""

    def register(function):
        FORWARDS.append(pytest.param(function, cause, breaks, id=function.__name__))
        return function

    return register


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(3, 3), nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self, x)


@forward(None)
def healthy_with_harmless_cuts(net, x):
    h = net.first(x)
    h = h - h.max().detach() + (h.round() - h).detach()
    return net.second(h * (h > -9))


@forward("detached")
def detach(net, x):
    h = net.first(x).tanh()
    return net.second(h.detach())  # <-


@forward("detached")
def data(net, x):
    return net.second(net.first(x).data)  # <-


@forward("no-grad")
def no_grad(net, x):
    with torch.no_grad():
        h = net.first(x)  # <-
    return net.second(h)


@forward("non-differentiable")
def comparison(net, x):
    h = net.first(x)
    return net.second((h > 0).float())  # <-


@forward("zero-gradient")
def sign(net, x):
    h = net.first(x)
    return net.second(h.sign())  # <-


@forward("unused")
def unused(net, x):
    return net.second(x)


@forward("dead-end")
def dead_end(net, x):
    net.first(x)  # <-
    return net.second(x)


@forward("detached")
def written_into_a_slice(net, x):
    table = torch.zeros(5, 3)
    table[1:] = net.first(x).detach()  # <-
    return net.second(table)


@forward("detached")
def inside_a_checkpoint(net, x):
    def block(h):
        return net.second(net.first(h).detach())  # <-

    return checkpoint(block, x, use_reentrant=False)


@forward("detached", breaks=True)
def after_a_graph_break(net, x):
    h = net.first(x).tanh()
    torch._dynamo.graph_break()
    return net.second(h.detach()) + x  # <-


@forward("detached", breaks=True)
def before_a_graph_break(net, x):
    h, other = net.first(x).detach(), net.second(x)  # <-
    torch._dynamo.graph_break()
    return h * other


@forward("dead-end", breaks=True)
def dropped_after_a_graph_break(net, x):
    h, other = net.first(x), net.second(x)  # <-
    torch._dynamo.graph_break()
    return other * h.size(0)


@forward("left-torch", breaks=True)
def number(net, x):
    scale = net.first(x).sum().item()  # <-
    return net.second(x) * scale


def check(report, model, function, cause):
    """Also that the first layer, and no other, is without a gradient when nothing is compiled."""
    plain = Net(function)
    plain.load_state_dict(model.state_dict())
    plain(X).square().sum().backward()
    idle = [name for name, p in plain.named_parameters() if p.grad is None or not p.grad.any()]
    assert failures(report) == dict.fromkeys(idle, cause) and bool(idle) == bool(cause), report
    assert all("# <-" in line for line in blamed_lines(report)), report
    assert len(blamed_lines(report)) == (cause not in (None, "unused"))
    assert report.complete and "compiled region" not in str(report)


def train(model, compiled, steps):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = compiled(X).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize(("function", "cause", "breaks"), FORWARDS)
def test_audit_and_watch(function, cause, breaks, warm):
    model = Net(function)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not breaks)
    if warm:
        compiled(X)
    check(audit(compiled, lambda: compiled(X)), model, function, cause)
    if not warm:
        torch._dynamo.reset()
    with watch(compiled) as w:
        train(model, compiled, 4)
    check(w.report, model, function, cause)


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.slow
def test_the_default_backend_gives_the_same_bits(warm, device):
    if device == "sim":
        pytest.skip("Inductor has no code for this device")
    model = Net(after_a_graph_break).to(device)
    twin, function = copy.deepcopy(model), torch.compile(lambda net, x: net(x.to(device)))
    if warm:
        function(model, X)
    with watch(model) as w:
        losses = train(model, lambda x: function(model, x), 5)
    torch._dynamo.reset()
    assert losses == train(twin, lambda x: function(twin, x), 5)
    check(w.report, model.cpu(), after_a_graph_break, "detached")


def with_functional_call(net, x):
    weights = {name: p * 2 for name, p in net.first.named_parameters()}
    with torch.no_grad():
        scale = x.abs().max()
    return net.second(torch.func.functional_call(net.first, weights, (x,)) / scale)


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("function", [detach, no_grad, with_functional_call])
def test_watching_adds_no_graph_and_no_recompilation(function, warm):
    model, counter = Net(function), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    if warm:
        compiled(X)
    with watch(model):
        train(model, compiled, 5)
    # Dynamo guards on the function that swaps weights, so it notices once that this is patched.
    assert counter.frame_count <= 1 + (warm and function is with_functional_call)
    while_watched = counter.frame_count
    train(model, compiled, 2)
    assert counter.frame_count == while_watched


def test_regions_are_called_directly_again_after_a_trace():
    function = torch.compile(lambda a: a.sin(), backend="eager")

    def regions():
        return [value for name, value in globals().items() if name.startswith("__compiled_fn")]

    with gradwalk.trace():
        function(leaf())
        assert any(hasattr(region, "intercepts") for region in regions())
    assert regions() and not any(hasattr(region, "intercepts") for region in regions())


def test_one_region_for_many_blocks_with_dynamic_shapes():
    blocks = nn.ModuleList(Net(lambda net, x: net.second(net.first(x)).tanh()) for _ in range(3))
    for block in blocks:
        block.compile(backend="aot_eager", dynamic=True)

    def loss():
        h = blocks[0](X)
        h = blocks[1](h[:3]).detach()  # <-
        return blocks[2](h[:2]).sum()

    report = audit(blocks, loss)
    assert {name[0] for name in failures(report)} == {"0", "1"} and len(report.groups) == 1
    assert "# <-" in blamed_lines(report)[0]


def test_a_region_that_writes_into_its_input():
    x, state = leaf(), torch.zeros(3)

    @torch.compile(backend="aot_eager")
    def remember(state, h):
        state.add_(h.detach())  # <-

    with gradwalk.trace():
        remember(state, x.exp())
        report = gradwalk.explain(state * leaf(), x)
    assert report.groups[0].cause == "detached" and "# <-" in blamed_lines(report)[0]


def test_reading_a_region_leaves_the_random_state_and_saved_tensor_hooks_alone():
    def run(traced):
        torch._dynamo.reset()
        torch.manual_seed(0)
        function, x = (
            torch.compile(lambda h: torch.dropout(h, 0.5, True).sin(), backend="aot_eager"),
            leaf(8),
        )
        with gradwalk.trace() if traced else torch.enable_grad():
            checkpoint(function, x, use_reentrant=False).sum().backward()
        return x.grad.tolist(), torch.get_rng_state().tolist()

    assert run(True) == run(False)


def test_a_region_that_cannot_be_read_is_never_passed(monkeypatch):
    monkeypatch.setattr(regions, "record", lambda *_: None)
    model = Net(detach)
    compiled = torch.compile(model, backend="aot_eager")
    report = audit(model, lambda: compiled(X))
    assert report["first.weight"].cause == "undetermined" and "force_eager" in str(report)
    with watch(model) as w:  # the real backward pass still tells which parameters learn
        train(model, compiled, 3)
    assert set(failures(w.report)) == {"first.weight", "first.bias"}
    assert "zero_grad" not in str(w.report)


def test_a_region_inside_a_reentrant_checkpoint_gets_no_wrong_cause():
    model = Net(None)
    block = torch.compile(lambda h: model.second(h.detach()), backend="aot_eager")
    with watch(model) as w:
        train(model, lambda x: checkpoint(block, model.first(x), use_reentrant=True), 3)
    assert model.first.weight.grad is None
    assert failures(w.report) == dict.fromkeys(["first.weight", "first.bias"], "undetermined")


def test_a_compiled_model_on_the_meta_device():
    with torch.device("meta"):
        model, x = torch.compile(Net(detach)), torch.ones(3)
    assert set(failures(audit(model, lambda: model(x))).values()) == {"detached"}


@pytest.mark.parametrize("cut", [False, True])
def test_cond(cut):
    model = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def one(h):
        return model[1](h.detach() if cut else h)  # <-

    def other(h):
        return model[2](h.detach() if cut else h)  # <-

    def loss():
        return torch.cond(X.sum() > -1, one, other, (model[0](X),)).sum()

    report = audit(model, loss)
    loss().backward()
    assert bool(model[0].bias.grad is not None and model[0].bias.grad.any()) != cut
    assert failures(report) == dict.fromkeys(["0.weight", "0.bias"] * cut, "detached")
    assert all("# <-" in line for line in blamed_lines(report))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_flex_attention_with_a_learned_bias(where, compiled, monkeypatch):
    if where == "cpu":  # torch has no fused backward there, but its reference code runs
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    with torch.device(where):
        shapes = {"bias": (128, 128), "cut": (128,), "spare": (1,)}
        model = nn.ParameterDict({name: torch.rand(shape) for name, shape in shapes.items()})
        q = torch.rand(1, 1, 128, 16, requires_grad=True)
    backend = "aot_eager" if where == "cpu" else "inductor"
    attend = (
        torch.compile(flex.flex_attention, backend=backend) if compiled else flex.flex_attention
    )

    def loss():
        bias, cut = model["bias"], model["cut"].detach()
        return attend(q, q, q, lambda score, b, h, i, j: score + bias[i, j] + cut[j]).square().sum()

    report = audit(model, loss)
    assert failures(report) == {"cut": "detached", "spare": "unused"}
    assert_agrees_with_backward(report, model, loss())


@pytest.mark.cuda
def test_an_audit_of_flex_attention_takes_no_more_memory_than_the_kernel():
    model = nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16)
    x = torch.rand(1, 1, 16_384, 64, device="cuda", dtype=torch.bfloat16)
    attend = torch.compile(flex.flex_attention)

    def peak(run):
        torch.cuda.reset_peak_memory_stats()
        run(lambda: attend(model(x), x, x).sum())
        return torch.cuda.max_memory_allocated()

    peak(lambda loss: loss())  # compiling takes memory too
    assert peak(lambda loss: audit(model, loss)) < 2 * peak(lambda loss: loss())
