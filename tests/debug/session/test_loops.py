"""watch() with late optimizers, opaque nodes and many steps. Weights that moved are the oracle."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import audit, watch
from gradwalk._debug import trace
from gradwalk._debug.evidence import case
from gradwalk._debug.session import tracing
from gradwalk._debug.torch_ import batch
from tests.support import blamed_lines, failures

X = torch.linspace(-1, 1, 6).view(2, 3)


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(3, 3) for name in names})


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.01)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.square().mean().backward()
    optimizer.step()


def of(layer, cause):
    return {f"{layer}.weight": cause, f"{layer}.bias": cause}


@contextlib.contextmanager
def unmoved(model):
    before, names = {n: p.detach().clone() for n, p in model.named_parameters()}, set()
    yield names
    names.update(n for n, p in model.named_parameters() if torch.equal(p, before[n]))


# Honest verdicts.


def test_a_watch_that_saw_nothing_is_not_ok():
    with watch(layers("a")) as w:
        pass
    assert not w.report.ok and not w.report.complete and "Nothing was audited" in str(w.report)


def test_after_a_fault_there_is_no_all_clear(monkeypatch):
    model = layers("a")
    optimizer = sgd(model)
    with watch(model, optimizer) as w:
        step(optimizer, model.a(X))
        monkeypatch.setattr(tracing.Tracing, "before_pass", lambda *_: 1 / 0)
        step(optimizer, model.a(X))
    assert not w.report.complete and "All " not in str(w.report) and not trace._open


@pytest.mark.parametrize("is_fed", [False, True])
def test_an_optimizer_that_never_steps_fails_only_if_its_weights_get_gradients(is_fed):
    model = layers("maker", "critic")
    for_maker, for_critic = sgd(model.maker), sgd(model.critic)
    with watch(model, [for_maker, for_critic]) as w:
        for _ in range(40):
            fake = model.maker(X)
            step(for_critic, model.critic(fake if is_fed else fake.detach()))
    assert failures(w.report) == (of("maker", "not-in-optimizer") if is_fed else {})
    assert w.report.complete and "All 4" not in str(w.report)


def test_frozen_parameters_are_listed_and_a_group_of_them_is_a_warning():
    model = layers("base", "head")
    model.base.requires_grad_(False)
    groups = [{"params": list(part.parameters())} for part in model.values()]
    for optimizer, warns in ((sgd(model), False), (torch.optim.SGD(groups), True)):
        with watch(model, optimizer) as w:
            step(optimizer, model.head(model.base(X)))
        audited = audit(model, model.head(model.base(X)), optimizer=optimizer)
        for report in (w.report, audited):
            assert (
                report.ok
                and "All 2 trained parameters" in str(report)
                and "meant to," not in str(report)
            )
            assert [(g.cause, "base.weight" in g.message) for g in report.warnings] == [
                ("frozen", True)
            ] * warns
    assert not audit(model, model.head(X), optimizer=optimizer, ignore="base.*").warnings


# Opaque nodes.


def function_returning(gradient):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, weight):
            ctx.save_for_backward(h, weight)
            return h * weight

        @staticmethod
        def backward(ctx, grad):
            h, weight = ctx.saved_tensors
            return gradient(grad * weight), (grad * h).sum(0)

    return Scale.apply


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (lambda g: g, None),
        (lambda g: None, "non-differentiable"),
        (torch.zeros_like, "zero-gradient"),
    ],
    ids=["values", "none", "zeros"],
)
def test_the_node_that_loses_the_gradient_is_blamed(gradient, cause, device):
    model = layers("a", "b").to(device)
    sound, faulty = function_returning(lambda g: g), function_returning(gradient)
    optimizer, x = sgd(model), X.to(device)
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            h = model.a(x) * model.b.weight[0]
            h = faulty(h, model.b.bias)
            step(optimizer, sound(h, model.b.weight[1]))
    assert failures(w.report) == dict.fromkeys(idle, cause) == (of("a", cause) if cause else {})
    assert blamed_lines(w.report) == ["h = faulty(h, model.b.bias)"] * bool(cause)
    assert "zero_grad" not in str(w.report) and "crosses" not in str(w.report)


@pytest.mark.parametrize(("steps", "warm_up"), [(1, 0), (3, 0), (3, 5)])
def test_a_factor_that_starts_at_zero_is_waited_for(steps, warm_up):
    model, scale = layers("a"), function_returning(lambda g: g)
    model.gate = nn.Parameter(torch.zeros(3))
    optimizer = sgd(model)
    with watch(model, optimizer, steps=steps) as w:
        for index in range(steps + 2 * warm_up):
            optimizer.param_groups[0]["lr"] = 0.01 * (index >= warm_up)
            step(optimizer, scale(model.a(X), model.gate) - 1)
    assert w.report.ok and ("zero for now" in str(w.report)) == (steps == 1)


def in_a_reentrant_checkpoint(model, function):
    def block(h):
        return h + function(model.b(h), torch.ones(3))  # <-

    return checkpoint(block, model.a(X), use_reentrant=True)


def behind_a_fused_projection(model, function):
    weight, bias = (
        torch.cat([model.a.get_parameter(n), model.b.get_parameter(n)]) for n in ("weight", "bias")
    )
    first, second = nn.functional.linear(X, weight, bias).chunk(2, -1)
    return first + function(second, torch.ones(3))  # <-


def on_its_own(model, function):
    return model.a(X) + function(model.b(X), torch.ones(3))  # <-


@pytest.mark.parametrize(
    "gradient", [lambda g: g, lambda g: None, torch.zeros_like], ids=["values", "none", "zeros"]
)
@pytest.mark.parametrize(
    "forward", [in_a_reentrant_checkpoint, behind_a_fused_projection, on_its_own]
)
def test_a_loss_of_gradient_that_the_graph_hides(forward, gradient):
    model, function = layers("a", "b"), function_returning(gradient)
    optimizer, weights = sgd(model), list(model.parameters())
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            if forward is on_its_own:
                grads = torch.autograd.grad(
                    forward(model, function).sum(), weights, allow_unused=True
                )
                for weight, grad in zip(weights, grads):
                    weight.grad = grad
                optimizer.step()
            else:
                step(optimizer, forward(model, function))
    assert set(failures(w.report)) == set(idle) and len(idle) in (0, 2)
    assert ["# <-" in line for line in blamed_lines(w.report)] == [True] * bool(idle)


@pytest.mark.parametrize("batched", [False, True])
def test_a_call_of_autograd_grad_that_cannot_be_probed_is_no_fault(batched):
    model, sound = layers("a"), function_returning(lambda g: g)
    optimizer, weights = sgd(model), list(model.parameters())
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            loss = sound(model.a(X), torch.ones(3)).sum()
            seed = torch.ones(2) if batched else None
            grads = torch.autograd.grad(loss, weights, seed, is_grads_batched=batched)
            if not batched:
                loss /= 2
            for weight, grad in zip(weights, grads):
                weight.grad = grad[0] if batched else grad
            optimizer.step()
    assert w.report.ok and not idle


def test_a_zero_factor_inside_a_reentrant_checkpoint_is_no_fault_of_a_function():
    model, sound = layers("a", "down", "up"), function_returning(lambda g: g)
    nn.init.zeros_(model.up.weight)
    optimizer = sgd(model)

    def block(h):
        return h + model.up(sound(model.down(h), torch.ones(3)))

    with unmoved(model) as idle, watch(model, optimizer) as w:
        for index in range(8):
            optimizer.param_groups[0]["lr"] = 0.01 * (index >= 5)
            step(optimizer, checkpoint(block, model.a(X), use_reentrant=True))
    assert w.report.ok and not idle


def test_zeros_at_every_step_are_mentioned():
    model = layers("a", "b")
    optimizer = sgd(model)
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            h = model.a(X)
            h.register_hook(torch.zeros_like)
            step(optimizer, model.b(h))
    assert {f.name for f in w.report.findings if "all zeros" in f.message} == idle != set()


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(("steps", "thaw"), [(3, 1), (3, 20), (None, 20)])
def test_a_layer_is_judged_once_it_is_unfrozen(steps, thaw, cut):
    model = layers("a", "b")
    optimizer = sgd(model)
    with unmoved(model) as idle, watch(model, optimizer, steps=steps) as w:
        for index in range(30):
            h = model.a.requires_grad_(index >= thaw)(X)
            step(optimizer, model.b(h.detach() if cut else h))
    assert failures(w.report) == dict.fromkeys(idle, "detached") and bool(idle) == cut
    assert all(finding.cause != "frozen" for finding in w.report.findings)


def test_gradients_that_come_to_be_cleared_before_the_step():
    model = layers("a")
    optimizer = sgd(model)
    with watch(model, optimizer, steps=None) as w:
        for _ in range(5):
            step(optimizer, model.a(X))
        with unmoved(model) as idle:
            for _ in range(5):
                model.a(X).sum().backward()
                optimizer.zero_grad()
                optimizer.step()
    assert failures(w.report) == dict.fromkeys(idle, "not-in-optimizer") != {}
    assert w.report.groups[0].step == 6


def test_a_late_cut_where_optimizers_step_inside_backward():
    model = layers("a", "b")
    optimizers = {weight: torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    with watch(model, steps=None) as w:
        for _ in range(5):
            model.b(model.a(X)).sum().backward()
        assert w.report.ok
        with unmoved(model) as idle:
            for _ in range(5):
                model.b(model.a(X).detach()).sum().backward()
    assert failures(w.report) == dict.fromkeys(idle, "detached") != {}


def test_a_hook_that_drops_the_gradient_is_not_put_down_to_zero_grad():
    model = layers("a", "b")
    optimizer = sgd(model)
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            h = model.a(X)
            h.grad_fn.register_hook(lambda grads, _: (None,) * len(grads))
            step(optimizer, model.b(h))
    assert failures(w.report) == dict.fromkeys(idle, "undetermined") and len(idle) == 2
    assert "zero_grad" not in str(w.report)


def test_a_loss_of_zero_is_not_put_down_to_zero_grad():
    model = layers("a")
    optimizer = sgd(model)
    with watch(model, optimizer) as w:
        step(optimizer, model.a(X) * 0)
    assert failures(w.report) == of("a", "zero-gradient")


@pytest.mark.parametrize("broken", [False, True])
def test_an_adjoint_solver(broken):
    solvers = pytest.importorskip("torchdiffeq")

    class Field(nn.ModuleDict):
        def forward(self, t, y):
            h = self.a(y).tanh()
            return self.b(h.detach() if broken else h)

    model = Field(layers("a", "b"))
    optimizer = sgd(model)
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            path = solvers.odeint_adjoint(model, X, torch.tensor([0.0, 1.0]), method="rk4")
            step(optimizer, path[-1])
    assert failures(w.report) == dict.fromkeys(idle, "zero-gradient") and len(idle) == 2 * broken
    assert ["odeint_adjoint" in line for line in blamed_lines(w.report)] == [True] * broken


@pytest.mark.cuda
def test_a_cut_inside_a_cuda_graph():
    class Net(nn.ModuleDict):
        def forward(self, x):
            return self.b(self.a(x).detach())

    model, x = Net(layers("a", "b")).cuda(), X.cuda()
    graphed = torch.cuda.make_graphed_callables(model, (x,), allow_unused_input=True)
    optimizer = sgd(model)
    with unmoved(model) as idle, watch(model, optimizer) as w:
        for _ in range(3):
            step(optimizer, graphed(x))
    assert set(failures(w.report)) == idle and len(idle) == 2 and "zero_grad" not in str(w.report)


def run_backward_inside(layer, h, grad):
    with torch.enable_grad():
        torch.autograd.backward(layer(h), grad)


@pytest.mark.parametrize("name", ["Plain", "CheckpointedDouble", "CompiledFunction"])
def test_a_function_is_known_by_what_it_does(name):
    def function(forward, backward):
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(name, (torch.autograd.Function,), methods).apply

    def recompute(ctx, grad):
        h = ctx.h.detach().requires_grad_()
        run_backward_inside(model.b, h, grad)
        return h.grad

    model = layers("a", "b")
    double = function(lambda ctx, h: h * 2, lambda ctx, grad: grad * 2)
    report = audit(model, lambda: double(model.a(X)).sum(), verify=True)
    assert failures(report) == of("b", "unused") and report["a.weight"].verified
    hidden = function(lambda ctx, h: setattr(ctx, "h", h) or model.b(h), recompute)
    assert audit(model, lambda: hidden(model.a(X)).sum()).ok
    hidden(model.a(X)).sum().backward()
    assert model.b.weight.grad is not None


# Late optimizers, and every step.


@pytest.mark.parametrize("made_late", [False, True])
@pytest.mark.parametrize("broken", [False, True])
def test_an_optimizer_is_judged_at_its_own_first_steps(broken, made_late):
    model, traced = layers("body", "head"), []
    for_head, for_body = sgd(model.head), None if made_late else sgd(model.body)
    with unmoved(model) as idle, watch(model) as w:
        for index in range(100):
            if index == 60 and made_late:
                for_body = sgd(model.body)
            model.zero_grad()
            h = model.body(X)
            model.head(h.detach() if (index >= 60) == broken else h).sum().backward()
            for_head.step()
            if index >= 60:
                for_body.step()
            traced.append(bool(trace._open))
    assert failures(w.report) == dict.fromkeys(idle, "detached") and len(idle) == 2 * broken
    assert w.report.complete and not any(traced[30:60] + traced[64:])


def test_a_group_that_is_added_later():
    model = layers("body", "head")
    model.body.requires_grad_(False)
    optimizer = sgd(model.head)
    with watch(model, optimizer) as w:
        for index in range(20):
            if index == 10:
                optimizer.add_param_group({"params": model.body.requires_grad_().parameters()})
            step(optimizer, model.head(model.body(X).data))
    assert failures(w.report) == of("body", "detached") and w.report.groups[0].step == 11


def test_what_learnt_in_one_phase_is_judged_again_in_the_next():
    model = layers("body", "head")
    with watch(model) as w:
        optimizer = sgd(model.body)
        for _ in range(5):
            step(optimizer, model.body(X))
        optimizer = sgd(model)
        with unmoved(model) as idle:
            for _ in range(5):
                step(optimizer, model.head(model.body(X).detach()))
    assert failures(w.report) == dict.fromkeys(idle, "detached") and len(idle) == 2


@pytest.mark.parametrize(
    ("is_cut", "first_step"),
    [(lambda i: i >= 40, 41), (lambda i: i % 10, None), (lambda i: i < 40, None)],
    ids=["for good", "by a schedule", "at first"],
)
def test_every_step_finds_a_gradient_that_stops(is_cut, first_step, monkeypatch):
    monkeypatch.setattr(tracing, "_OPS_BETWEEN_STEPS", 100)
    model = layers("a", "b")
    optimizer = sgd(model)
    with watch(model, optimizer, steps=None) as w:
        for index in range(60):
            h = model.a(X)
            step(optimizer, model.b(h.detach() if is_cut(index) else h))
            assert index < 4 or trace._open[0].ops <= 100
    found = [(group.cause, group.step) for group in w.report.groups]
    assert found == [("detached", first_step)] * bool(first_step)
    assert "Watched 60 optimizer steps" in str(w.report) and "detach" in str(w.report)


def test_a_full_trace_starts_again(monkeypatch):
    monkeypatch.setattr(tracing, "_MAX_OPS", 200)
    model = layers("a", "b")
    optimizer = sgd(model)
    with watch(model, optimizer, steps=1) as w:
        with torch.no_grad():
            for _ in range(333):
                model.b(model.a(X))
        step(optimizer, model.b(model.a(X).detach()))
    assert failures(w.report) == of("a", "detached")


def test_a_full_trace_of_the_users_blames_nothing_that_came_before():
    model = layers("a", "b")
    with gradwalk.trace(max_ops=50), torch.no_grad():
        for _ in range(30):
            model.b(model.a(X))
        with torch.enable_grad():
            report = audit(model, model.b(model.a(X).detach()))
    assert failures(report) == of("a", "undetermined")


# Doing no harm.


@pytest.mark.parametrize("unused", [False, True])
def test_accumulation_reads_the_trace_in_linear_time(unused, monkeypatch):
    read, original = [], case.TraceEvidence

    def counting(recording):
        read.append(recording.recorder.ops())
        return original(recording)

    monkeypatch.setattr(case, "TraceEvidence", counting)
    model = layers("base", "head", *["spare"] * unused)
    model.base.requires_grad_(False)
    with watch(model, sgd(model)):
        for _ in range(500):
            model.head(model.base(X)).sum().backward()
        assert read and sum(read) <= 2 * trace._open[0]._recorder.ops()


@pytest.mark.parametrize("may_read", [False, True])
def test_a_device_is_read_at_most_once_for_each_pass_or_step(accelerator, may_read, monkeypatch):
    reads, read = [], batch._read
    monkeypatch.setattr(batch, "may_read_devices", lambda: may_read)
    monkeypatch.setattr(batch, "_read", lambda given: reads.append(bool(given)) or read(given))
    model, x = layers("a", "b", "c", "spare").to(accelerator), X.to(accelerator)
    optimizer, scale = sgd(model), function_returning(torch.zeros_like)
    with watch(model, optimizer, steps=4) as w:
        for _ in range(3):
            optimizer.zero_grad()
            loss = model.c(scale(model.a(x), model.b.weight[0] + model.b.bias)).sum()
            for action in (loss.backward, optimizer.step):
                reads.clear()
                action()
                assert sum(reads) == may_read
    zeros = of("a", "zero-gradient") if may_read else {}
    assert failures(w.report) == of("spare", "unused") | zeros
    assert w.report.complete == may_read


@pytest.mark.cuda
def test_watching_under_sync_debug_mode_and_in_a_capture():
    model, x = layers("a", "zeroed").cuda(), X.cuda()
    optimizer, stream, graph = sgd(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def train():
        step(optimizer, model.a(x) + model.zeroed(x) * 0)

    with watch(model, optimizer, steps=10) as w:
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        with torch.cuda.graph(graph):
            train()
    graph.replay()
    assert not w.report.groups


def test_watching_keeps_no_variable_and_no_model_alive():
    def train():
        model = layers("a")
        optimizer = sgd(model)
        with watch(model) as w:
            for index in range(5):
                h = model.a(X)
                first = first if index else weakref.ref(h)  # noqa: F821
                step(optimizer, h)
            assert first() is None
        return w, weakref.ref(model), weakref.ref(model.a.weight)

    gc.disable()
    try:
        w, *references = train()
        assert w.report.ok and [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_profile_with_stacks_holds_none_of_gradwalks_work():
    model = layers("a", "spare")
    optimizer = sgd(model)

    def events():
        with torch.profiler.profile(with_stack=True) as profile:
            step(optimizer, model.a(X))
        return len(profile.profiler.kineto_results.events())

    plain = events()
    with watch(model) as w:
        assert events() < 2 * plain + 100
    assert failures(w.report) == of("spare", "unused")


def test_an_unused_lazy_layer_is_only_unused():
    model = nn.ModuleDict({"body": nn.LazyLinear(1), "spare": nn.LazyLinear(2)})
    optimizer = sgd(model)
    with watch(model, optimizer) as w:
        for _ in range(4):
            step(optimizer, model.body(X))
    assert failures(w.report) == of("spare", "unused") and w.report.complete
