"""With every step traced, a steady step is cheap, and what goes wrong late still gets its line."""

import collections
import ctypes
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk._debug import clock
from gradwalk._debug.session import guard, tracing
from gradwalk._debug.session.passes import PassObserver
from tests import simulated_device
from tests.debug.checks import test_non_finite as parts
from tests.debug.checks.helpers import (
    is_clean,
    line_of,
    mlp,
    sgd,
    the_group,
    the_warning,
    train,
    watched,
)

#: No checkup falls on this step or its neighbours.
LATE = 21
INF = float("inf")


@pytest.fixture
def judged(monkeypatch):
    """The passes that are judged in full. `judged.all()` makes every one of them so."""

    class Judged(list):
        def all(self):
            monkeypatch.setattr(clock._Look, "is_over", lambda _: False)

    passes, finish = Judged(), PassObserver.finish
    monkeypatch.setattr(PassObserver, "finish", lambda *a: passes.append(1) or finish(*a))
    return passes


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16)])
        self.qkv, self.out, self.is_fused = nn.Linear(16, 48), nn.Linear(16, 16), is_fused
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.register_buffer("future", torch.ones(8, 8).triu(1).bool())

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).chunk(3, -1)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT / 4).masked_fill(self.future, -INF).softmax(-1) @ v
        x = x + self.out(mixed)
        return x + self.mlp(self.norms[1](x))


def transformer_step(blocks, device="cpu", is_fused=True):
    layers = (Block(is_fused) for _ in range(blocks))
    model = nn.Sequential(nn.Embedding(10, 16), *layers, nn.Linear(16, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    ids = torch.randint(10, (2, 8)).to(device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()

    return model, step


@pytest.mark.simulated
@pytest.mark.parametrize("is_fused", [True, False])
def test_the_kernels_and_the_synchronisations_of_a_steady_step(is_fused):
    model, step = transformer_step(4, simulated_device.NAME, is_fused)

    def count():
        with simulated_device.counting() as counts:
            step()
        return counts

    plain = [count() for _ in range(2)][-1]
    with gradwalk.watch(model, steps=None) as watch:
        steps = [count() for _ in range(LATE)]
    assert is_clean(watch.report) and plain["waits"] == 0
    assert steps[0]["kernels"] > 1.5 * plain["kernels"]
    for each in steps[4:]:
        assert each["kernels"] <= 1.25 * plain["kernels"] and each["waits"] == 1, (each, plain)


@pytest.mark.parametrize("steps", [3, None])
def test_a_steady_step_runs_no_python_for_each_parameter(steps, monkeypatch):
    def lines_run(blocks):
        (model, step), lines = transformer_step(blocks), collections.Counter()

        def trace(frame, event, argument):
            lines[frame.f_code.co_filename] += "gradwalk" in frame.f_globals["__name__"]
            return trace

        with gradwalk.watch(model, steps=steps):
            before = sys.gettrace()
            for number in range(1, LATE + 1):
                sys.settrace(trace if number == LATE else before)
                step()
            sys.settrace(before)
        return +lines

    monkeypatch.setattr(guard, "IS_DEBUGGED", True)
    small = lines_run(1)
    assert clock.__file__ in small and lines_run(3) == small


def step_by_hand(model, loss):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 1e-3 * parameter.grad


LIBC = ctypes.CDLL(None)


class Account(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_in_use():
    LIBC.mallinfo2.restype = Account
    counts = LIBC.mallinfo2().counts
    return counts[4] + counts[7]  # in mapped blocks, and in the others


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_heap_is_flat_between_two_checkups(by_hand, monkeypatch):
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_STEPS", 100)
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_PASSES", 100)
    (model, step), sizes = transformer_step(1), []
    step = (
        (lambda: step_by_hand(model, model(torch.arange(8)).square().mean())) if by_hand else step
    )
    with gradwalk.watch(model, steps=None) as watch:
        for _ in range(380):
            step()
            sizes.append(heap_in_use())
    assert max(sizes[360:]) - max(sizes[270:290]) < 100_000 and is_clean(watch.report)


def from_step(step, part):
    """`part` takes the place of doing nothing, on lines that have all run before."""
    numbers = iter(range(1, 999))
    return lambda h: part(h, next(numbers) >= step)


def log_of_negative(h, is_late):
    return (h.square() + (-9 if is_late else 1)).log() * 2  # <- cause


def root_of_zero(h, is_late):
    return (h.square() * (not is_late)).sqrt()  # <- cause


def bad_data(h, is_late):
    x = torch.full((5, 1), float("nan") if is_late else 1.0).numpy()
    return h * torch.from_numpy(x).to(h.device) + 1  # <- cause


def bad_data_that_is_masked_too_late(h, is_late):
    x = torch.tensor([float("nan") if is_late else 1.0, 1, 1, 1, 1]).to(h.device)  # <- cause
    return (h * x[:, None]).tanh()[1:]


def overflow_in_a_product(h, is_late):
    big = h.abs() * (1e30 if is_late else 1) + 1
    product = big @ big.T  # <- cause
    return F.layer_norm(product + 1, (5,))[:, 0]


def nan_as_a_number(h, is_late):
    total = (h @ h.T).sum()
    return total + (float("nan") if is_late else 1.0)  # <- cause


def mean_by_a_count_of_zero(h, is_late):
    total = (h * (not is_late)).sum()
    return total / (0 if is_late else 5)  # <- cause


def zero_times_mask(h, is_late):
    logs = h.masked_fill(parts.keep(h), -INF if is_late else -9)  # <- masked
    moved = logs + 1
    return moved * ~parts.keep(h) + 1  # <- cause


@pytest.mark.parametrize(
    "part",
    [
        log_of_negative,
        root_of_zero,
        bad_data,
        bad_data_that_is_masked_too_late,
        overflow_in_a_product,
        zero_times_mask,
        nan_as_a_number,
        mean_by_a_count_of_zero,
    ],
)
def test_a_nan_on_lines_that_have_run_before(part, device):
    model, late = mlp(device=device), from_step(LATE, part)
    report = watched(lambda: train(model, lambda x: late(model(x)).sum() * 1e-3, LATE), None)
    grads = [parameter.grad for parameter in model.parameters()]
    assert not all(each.isfinite().all() for each in (late(model[2].bias.expand(5, 1)), *grads))
    group = the_group(report, "non-finite")
    assert group.line and group.step == LATE, report


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("part, words", parts.PARTS)
def test_a_late_nan_gets_the_line_that_a_first_one_gets(part, words, device):
    model, late = mlp(device=device), from_step(LATE, lambda h, is_late: part(h) if is_late else h)
    report = watched(lambda: train(model, lambda x: late(model(x)).sum(), LATE), None)
    group = the_group(report, "non-finite")
    assert group.line and group.step == LATE and words in f"{group.message} {group.fix}", report


@pytest.mark.parametrize("is_sudden", [False, True])
def test_a_gradient_that_overflows(is_sudden, device):
    model, steps = mlp(device=device), iter(range(1, 99))

    def loss(x):
        step = next(steps)
        factor = 1e30 if step == LATE else 1 if is_sudden else 10.0 ** (step / 3)
        y = model(x) * (1e-20 if step == LATE else 1)
        y = y * factor  # <- cause
        return (y * factor**0.5).sum()  # <- seen

    optimizer = torch.optim.Adam(model.parameters())
    report = watched(lambda: train(model, loss, LATE, optimizer), None)
    [group] = report.groups
    assert group.step == LATE and not model[0].weight.grad.isfinite().all()
    is_spared = is_sudden and device != "cpu"
    assert "<- seen" in line_of(group.places["seen"]) if is_spared else "<- cause" in line_of(group)


@pytest.mark.parametrize("layer", [0, -1])
def test_a_weight_that_is_spoilt_late(layer, device):
    model, step = transformer_step(1, device)
    with gradwalk.watch(model, steps=None) as watch:
        for number in range(1, LATE + 1):
            if number == LATE:
                model[layer].weight.detach().mul_(float("nan"))
            step()
    [group] = watch.report.groups
    assert group.cause == "non-finite" and group.step == LATE, watch.report


def cut_by_a_flag(model, x, is_late):
    with torch.set_grad_enabled(not is_late):
        h = model[0](x)
    return model[2](h).sum()


class Withholds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_late):
        ctx.is_late = is_late
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None if ctx.is_late else gradient, None


def withheld(model, x, is_late):
    return model[2](Withholds.apply(model[0](x), is_late)).sum()


def sometimes_unused(model, x, is_late):
    return model[2](torch.ones(4) if is_late else model[0](x)).sum()


def thawed_under_no_grad(model, x, is_late):
    model[0].requires_grad_(not is_late or next(model.late_passes) > 14)
    return cut_by_a_flag(model, x, is_late)


def plain(model, x, is_late):
    return model(x).sum()


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("late", [range(LATE, 99), range(LATE, LATE + 1), range(0, 99, 2)])
@pytest.mark.parametrize(
    "loss", [cut_by_a_flag, thawed_under_no_grad, withheld, sometimes_unused, plain]
)
def test_the_report_is_that_of_judging_every_step(loss, late, micro_batches, judged):
    def program():
        torch.manual_seed(0)
        model, critic = mlp(), mlp()
        optimizer, other = sgd(model), sgd(critic)
        model.late_passes = iter(range(999))
        for step in range(1, 46):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                loss(model, torch.randn(3), step in late).backward()
            if loss is plain and step in late:
                model[0].zero_grad()
            optimizer.step()
            other.zero_grad()
            critic(torch.randn(3)).backward()
            other.step()

    def findings(steps):
        report = watched(program, steps)
        groups = [(g.cause, g.line, g.step, len(g.findings)) for g in report.groups]
        return groups, report.complete, report.warnings, report._content.headline

    traced = findings(None)
    assert len(judged) < 45 * micro_batches / 2
    observed = findings(3)
    judged.all()
    assert observed == traced == findings(None)


@pytest.mark.parametrize("part", [log_of_negative, root_of_zero])
def test_a_late_nan_with_no_optimizer_as_the_trace_starts_again(part, monkeypatch):
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_PASSES", 1)
    model, late = mlp(), from_step(LATE, part)
    with gradwalk.watch(model, steps=None) as watch:
        for _ in range(LATE):
            step_by_hand(model, loss := late(model(torch.randn(5, 3))).sum())
    assert not (loss + model[0].weight).isfinite().all()
    assert the_group(watch.report, "non-finite").line


def test_a_hook_on_a_weight_that_makes_a_nan_at_the_last_step(device):
    def program():
        model, factors = mlp(device=device), iter([1] * (LATE - 1) + [0])
        model[0].weight.register_hook(lambda gradient: gradient / next(factors))
        train(model, lambda x: model(x).sum(), LATE)
        assert not model[0].weight.isfinite().all()

    assert "hooks" in the_group(watched(program, None), "non-finite").fix


def test_a_mask_of_infinities_that_the_graph_saves_is_no_change(device, judged):
    model = mlp(5, device)
    mask = torch.full((5, 5), -INF).triu(1).to(device)

    def loss(x):
        h = model(x)
        scores = h + mask
        return (scores.sigmoid() * h).sum() + scores.relu().sum()

    assert is_clean(watched(lambda: train(model, loss, LATE), None)) and len(judged) < 7


def test_a_term_that_goes_idle_late():
    model = mlp()

    def add_term(y, is_late):
        term = y.square().sum()
        if is_late:
            term = term.detach()  # <- cause
        return y.sum() + term

    late = from_step(LATE, add_term)
    report = watched(lambda: train(model, lambda x: late(model(x)), LATE + 1), None)
    assert the_warning(report, "detached").step == LATE


def test_an_error_in_a_steady_pass():
    def write(y, is_late):
        y = y.exp()  # <- saved
        (y if is_late else y.clone()).add_(1)  # <- cause
        return y.sum()

    model, late = mlp(), from_step(LATE, write)
    report = watched(lambda: train(model, lambda x: late(model(x)), LATE), None, "inplace")
    assert the_group(report, "modified-in-place").line


def test_a_recomputation_that_differs_late():
    model, calls = mlp(), iter(range(1, 999))

    def part(h):
        return h[: 4 if next(calls) == 2 * LATE else 5].sin()  # <- cause

    def loss(x):
        return checkpoint(part, model(x), use_reentrant=False).sum()

    [group] = watched(lambda: train(model, loss, LATE), None, "different metadata").groups
    assert group.cause == "recomputed-differently" and "<- cause" in line_of(group)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset):
        ctx.offset = offset
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (gradient * 0 + ctx.offset).sqrt(), None


def nan_in_a_custom_backward(y, is_late):
    return Root.apply(y, -1 if is_late else 1).sum()


def node_that_raises(y, is_late):
    matrix = torch.tensor([[2, -1j], [1j, 1]]) * y.sum()
    return (torch.linalg.eigh(matrix).eigenvectors.imag * is_late).sum() + y.sum()


def hook_that_raises(y, is_late):
    y = y.sin()
    y.register_hook(lambda gradient: gradient.view(7) if is_late else gradient)
    return y.cos().sum()


def written_through_a_view(y, is_late):
    y = y.clone()
    y[0].mul_(y[1].detach().clone())
    return (y.square() * (not is_late)).sqrt().sum()


def carried_over(y, is_late, last=[None]):  # noqa: B006
    earlier, last[0] = last[0], y.exp()
    return (last[0] + (earlier if is_late else y)).sum()


@pytest.mark.parametrize(
    "part, error",
    [
        (nan_in_a_custom_backward, None),
        (written_through_a_view, None),
        (node_that_raises, "ill-defined"),
        (hook_that_raises, "invalid for input"),
        (carried_over, "second time"),
    ],
)
def test_a_steady_pass_loses_no_line(part, error, judged):
    def report():
        torch.manual_seed(0)
        model, late = mlp(), from_step(LATE, part)
        return watched(lambda: train(model, lambda x: late(model(x)), LATE), None, error)

    quick = report()
    assert len(judged) < 9 and quick.groups[0].line and quick.groups[0].step == LATE
    judged.all()
    assert quick.to_json() == report().to_json()


def test_others_hear_the_ops_of_a_steady_pass():
    def heard(step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
        with gradwalk.trace() as trace:
            step()
        return sum(event.name == "aten::mm" for event in profile.events()), trace.ops

    model, step = transformer_step(1)
    step()
    plain = heard(step)
    with gradwalk.watch(model, steps=None):
        for _ in range(LATE - 2):
            step()
        assert heard(step) == plain and all(plain)
