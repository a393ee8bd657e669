"""A loop passes if its weights move, however they are updated, and fails if they stand still."""

import linecache
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradwalk
from tests.debug.checks.helpers import is_clean, mlp, train, watched
from tests.support import failures


@pytest.fixture
def dirty_memory():
    """Makes empty() hold NaN, as blocks that CUDA's allocator hands out again often do."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_loss_scaler_with_master_weights_recovers():
    """As DeepSpeed, Megatron and fairseq train in float16."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).half()
    masters = {p: p.detach().float().requires_grad_() for p in model.parameters()}
    optimizer, scale, taken = torch.optim.SGD(masters.values(), lr=0.01), 2.0**17, 0
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(20):
            model.zero_grad()
            (model(torch.rand(8, 4).half()).float().add(1).square().mean() * scale).backward()
            if not all(p.grad.isfinite().all() for p in masters):
                scale /= 2
                continue
            for parameter, master in masters.items():
                master.grad = parameter.grad.float() / scale
            optimizer.step()
            taken += 1
            for parameter, master in masters.items():
                parameter.data.copy_(master)
    assert 15 < taken < 20 and all(p.isfinite().all() for p in masters)
    assert watch.report.ok, watch.report


def test_a_placeholder_gradient_that_a_hook_drops(dirty_memory):
    """As Megatron and Transformer Engine do when they accumulate into `main_grad`."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            ctx.weight.main_grad += grad.T @ ctx.x
            return None, torch.empty_like(ctx.weight)

    model = nn.Linear(4, 4, bias=False)
    weight, optimizer = model.weight, torch.optim.SGD(model.parameters(), lr=0.01)
    weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(3):
            weight.main_grad = torch.zeros(4, 4)
            for _ in range(2):
                Linear.apply(torch.rand(2, 4), weight).square().sum().backward()
            weight.grad = weight.main_grad
            optimizer.step()
            weight.grad = None
    assert weight.isfinite().all()
    assert watch.report.ok, watch.report


def test_baddbmm_with_beta_zero_does_not_read_its_input(dirty_memory):
    model = nn.Linear(4, 4)
    with gradwalk.watch(model) as watch:
        q = (model(torch.rand(1, 3, 4)) - 10).log()
        torch.baddbmm(torch.empty(1, 3, 3), q, q.mT, beta=0).sum().backward()
    [group] = watch.report.groups
    assert ".log()" in linecache.getline(group.file, group.line), watch.report


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def test_a_subclass_of_an_optimizer_is_judged_like_its_base():
    class Logged(torch.optim.AdamW):
        pass

    model = net()
    optimizer = Logged(model.parameters())
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(20):
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.zero_grad()
            optimizer.step()
    assert not watch.report.ok


def test_a_multiplier_with_a_gradient_set_by_hand_is_no_master_weight():
    model, multiplier = net(), torch.zeros(1, requires_grad=True)
    optimizers = [torch.optim.SGD(model[0].parameters()), torch.optim.SGD([multiplier])]
    with gradwalk.watch(model, optimizers) as watch:
        for _ in range(20):
            model.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            loss.backward()
            multiplier.grad = -loss.detach().reshape(1)
            for optimizer in optimizers:
                optimizer.step()
    assert watch.report["2.weight"].cause == "not-in-optimizer"


@pytest.mark.parametrize("copies_back", [True, False])
def test_master_weights_must_reach_the_model(copies_back):
    model = net()
    masters = {p: p.detach().clone().requires_grad_() for p in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(20):
            model.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            for parameter, master in masters.items():
                master.grad = parameter.grad.clone()
            optimizer.step()
            for parameter, master in masters.items() if copies_back else ():
                parameter.data.copy_(master)
    assert watch.report.ok == copies_back, watch.report


class SignDescent(torch.optim.Optimizer):
    """It writes through .data, which no version counter shows."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.data -= group["lr"] * parameter.grad.sign()


OPTIMIZERS = {
    "sgd": lambda weights, lr: torch.optim.SGD(weights, lr),
    "momentum": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9),
    "adam": lambda weights, lr: torch.optim.Adam(weights, lr),
    "adamw": lambda weights, lr: torch.optim.AdamW(weights, lr, foreach=True),
    "rmsprop": lambda weights, lr: torch.optim.RMSprop(weights, lr),
    "sign": SignDescent,
}
SCHEDULES = {
    "constant": lambda step: 1,
    "warm-up": lambda step: min(step / 5, 1),
    "cosine": lambda step: (1 + math.cos(math.pi * min(step / 6, 1))) / 2,
}
FAULTS = ("detach", "left out", "cleared", "rate of 0", "not copied back", "restored", "tiny rate")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 99),
    kind=st.sampled_from(sorted(OPTIMIZERS)),
    schedule=st.sampled_from(sorted(SCHEDULES)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    passes=st.integers(1, 3),
    has_masters=st.booleans(),
    fault=st.none() | st.sampled_from(FAULTS),
    steps=st.sampled_from([3, None]),
)
def test_the_weights_before_and_after_are_the_oracle(
    seed, kind, schedule, dtype, passes, has_masters, fault, steps
):
    torch.manual_seed(seed)
    model = net().to(dtype)
    first = {name: p.detach().clone() for name, p in model.named_parameters()}

    def program():
        own = list(model.parameters())[: 2 if fault == "left out" else None]
        held = [p.detach().float().clone().requires_grad_() for p in own] if has_masters else own
        rate = {"rate of 0": 0.0, "tiny rate": 1e-30}.get(fault, 0.1)
        optimizer = OPTIMIZERS[kind](held, rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, SCHEDULES[schedule])
        for _ in range(12):
            model.zero_grad()
            for _ in range(passes):
                hidden = model[:2](torch.randn(8, 4, dtype=dtype))
                hidden = hidden.detach() if fault == "detach" else hidden
                (model[2](hidden) - 3).square().mean().backward()
            for parameter, master in zip(own, held) if has_masters else ():
                master.grad = None if parameter.grad is None else parameter.grad.float().clone()
            if fault == "cleared":
                optimizer.zero_grad()
            optimizer.step()
            scheduler.step()
            for parameter, master in zip(own, held) if fault != "not copied back" else ():
                parameter.data.copy_(master)
            if fault == "restored":
                model[0].bias.data.copy_(first["0.bias"])

    report = watched(program, steps)
    still = {name for name, p in model.named_parameters() if torch.equal(p, first[name])}
    failed = {finding.name for finding in report.findings if not finding.ok}
    assert failed <= still, report
    # Nothing tells whether an unknown optimizer is adding up updates of 16 bits in its state.
    is_excused = kind == "sign" and dtype == torch.bfloat16 and "not moved so far" in str(report)
    assert report.ok == (not still) or is_excused, report
    assert not (still and "and move" in str(report).partition("\n")[0])


def test_an_optimizer_that_is_handed_the_scaler(device):
    """It is called for a step that overflowed too, and finds that out by itself."""
    if device not in ("cpu", "cuda"):
        pytest.skip("no scaler for this device")

    class Own(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self, grad_scaler):
            grads = [p.grad for p in self.param_groups[0]["params"]]
            grad_scaler.unscale_(self)
            if all(grad.isfinite().all() for grad in grads):
                for parameter, grad in zip(self.param_groups[0]["params"], grads):
                    parameter.data -= 0.01 * grad

    model, scaler = net().to(device), torch.amp.GradScaler(device, init_scale=2.0**18)
    optimizer = Own(model.parameters())
    with gradwalk.watch(model, optimizer) as watch, pytest.warns(FutureWarning):
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = (model(torch.rand(8, 4, device=device)).float() - 2).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**18 and watch.report.ok and "and move" in str(watch.report)


def test_a_weight_that_stands_still_on_any_device(device):
    model = net().to(device)
    optimizer = torch.optim.SGD([{"params": part.parameters()} for part in model[::2]], lr=0.1)
    first = model[2].bias.detach().clone()
    with gradwalk.watch(model, optimizer) as watch:
        for _ in range(5):
            optimizer.zero_grad()
            (model(torch.ones(4, device=device)) - 3).square().sum().backward()
            optimizer.step()
            model[2].bias.data.copy_(first)
    assert failures(watch.report) == {"2.bias": "no-update"}


def test_a_target_network_that_follows_inside_the_model_needs_no_gradient():
    def program():
        both = nn.ModuleDict({"online": net(), "target": net()})
        optimizer = torch.optim.SGD(both.online.parameters(), lr=0.1)
        for _ in range(5):
            x = torch.rand(8, 4)
            optimizer.zero_grad()
            (both.online(x) - both.target(x).detach()).square().mean().backward()
            optimizer.step()
            for target, online in zip(both.target.parameters(), both.online.parameters()):
                target.data.lerp_(online.data, 0.1)

    assert str(watched(program)).startswith("All 4 trained parameters get a gradient and move")


def test_a_first_gradient_at_the_last_watched_step_is_not_judged_before_its_update():
    model, steps = mlp(), iter(range(1, 9))
    model.late = torch.nn.Parameter(torch.ones(1))
    with gradwalk.watch(model) as watch:
        train(model, lambda x: (model(x) + model.late * (next(steps) > 2)).sum(), 3)
        assert is_clean(watch.report) and model.late != 1


def test_an_inner_solver_that_takes_no_gradient_is_not_waited_for():
    class Halve(torch.optim.Optimizer):
        def step(self):
            with torch.no_grad():
                self.param_groups[0]["params"][0].mul_(0.5)

    def loss(x):
        inner = torch.nn.Linear(1, 1, bias=False)
        solvers.append((inner, Halve(inner.parameters(), {})))
        solvers[-1][1].step()
        return inner(model(x)).sum()

    model, solvers = mlp(), []
    assert is_clean(watched(lambda: train(model, loss)))
