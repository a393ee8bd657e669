"""NaN and Inf. The oracle is whether the engine leaves any in the loss or in a .grad."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk._debug.evidence import finite
from gradwalk._debug.torch_ import batch
from tests.debug.checks.helpers import is_clean, line_of, mlp, sgd, the_group, train, watched
from tests.support import leaf

INF = float("inf")


def keep(h):
    return (torch.arange(5)[:, None] > 0).to(h.device)


def root_of_zero(h):
    return (h * torch.zeros_like(h)).sqrt()  # <- cause


def log_of_negative(h):
    y = (-h.abs()).log()  # <- cause
    return y.view(-1)[1:] * 2


def inf_comes_first(h):
    big = (h.abs() + 100).exp()  # <- cause
    return big / big


def masked_branch(h):
    logs = (h.abs() * keep(h) - 1e-3 * ~keep(h)).sqrt()  # <- cause
    return torch.where(keep(h), logs, 0.0)


def singular_in_masked_branch(h):
    roots = (h.abs() * keep(h)).sqrt()  # <- cause
    return torch.where(keep(h), roots, 0.0)


def zero_times_mask(h):
    logs = torch.cat([h, h], 1).masked_fill(keep(h), -INF)  # <- masked
    return logs * ~keep(h)  # <- cause


def every_key_masked(h):
    scores = (h @ h.T).masked_fill(~keep(h), -INF)  # <- masked
    weights = scores.softmax(1)  # <- cause
    return (weights @ h)[1:]


def empty_selection(h):
    return h[h > 1e9].mean() + h  # <- cause


def overflowing_cast(h):
    return (h.abs() + 1e6).half().float()  # <- cause


def constant_made_without_grad(h):
    with torch.no_grad():
        scale = h[:1].std()  # <- cause
    return h * scale


def missing_label(h):
    labels = torch.tensor([float("nan"), 1, 1, 1, 1]).to(h.device)[:, None]  # <- cause
    return torch.where(keep(h), (h - labels).square(), 0.0)


PARTS = [
    (root_of_zero, "derivative at 0"),
    (log_of_negative, "negative number"),
    (inf_comes_first, "turns into NaN in div()"),
    (masked_branch, "Mask before"),
    (singular_in_masked_branch, "Dropping those places afterwards"),
    (zero_times_mask, "0 * -Inf"),
    (every_key_masked, "every key is masked"),
    (empty_selection, "no elements"),
    (overflowing_cast, "too large for the new type"),
    (constant_made_without_grad, "fewer than two"),
    (missing_label, "already holds NaN"),
]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("part, words", PARTS)
def test_the_op_that_made_the_first_one(part, words, device):
    model, x = mlp(device=device), torch.rand(5, 3).to(device)
    loss = part(model(x)).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()))
    assert not all(each.isfinite().all() for each in (loss, *grads))

    audited = gradwalk.audit(model, lambda: part(model(x)).sum(), verify=True)
    unverified = gradwalk.audit(model, lambda: part(model(x)).sum())
    assert unverified.ok == bool(loss.isfinite())
    in_loop = watched(lambda: train(model, lambda x: part(model(x)).sum()))
    for report in (audited, in_loop):
        group = the_group(report, "non-finite")
        assert group.line and words in f"{group.message} {group.fix}", report
    assert in_loop.groups[0].step == 1


def test_verify_needs_no_trace():
    x, other = torch.zeros(3, requires_grad=True), leaf()
    bad, good = gradwalk.explain((x.sqrt() * 0 + other).sum(), [x, other], verify=True)
    assert (bad.cause, bad.op, bad.verified) == ("non-finite", "sqrt()", True) and good.ok
    [broken] = gradwalk.explain((x * torch.full((3,), INF)).sin().sum(), x, verify=True)
    assert broken.cause == "non-finite" and "audit()" in broken.fix


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_scan_agrees_with_torch(dtype, device):
    views = [
        lambda t: t,
        lambda t: t.T,
        lambda t: t[1:, :-1],
        lambda t: t[::2, ::3],
        lambda t: t[3].expand(4, -1),
    ]
    tensors = []
    for position in range(0, 7 * 151, 13):
        base = torch.full((7 * 151,), torch.finfo(dtype).max, dtype=dtype)
        base[position] = [float("nan"), INF, -INF][position % 3]
        tensors += [view(base.view(7, 151).to(device)) for view in views]
    kinds = {
        finite.Holds.NAN: "isnan",
        finite.Holds.PLUS_INF: "isposinf",
        finite.Holds.MINUS_INF: "isneginf",
    }
    expected = {
        i: kind
        for i, t in enumerate(tensors)
        for kind, test in kinds.items()
        if getattr(t.cpu(), test)().any()
    }
    assert finite.non_finite(tensors) == expected and 0 < len(expected) < len(tensors)


def test_values_that_never_matter_are_no_finding():
    model = mlp(4)
    for parameter in model[0].parameters():
        parameter.register_hook(torch.nan_to_num)

    def loss(x):
        h = model[0](x)
        metric = (h * 0 / 0).mean()
        logits = model[2](h + (h * 0).sqrt().detach()).masked_fill(torch.eye(5, 4) > 0, -INF)
        mended = (model[0](x) * 0).sqrt().sum()
        return logits.softmax(1)[:, 0].sum() + metric.detach().nan_to_num() * logits[4, 0] + mended

    assert is_clean(watched(lambda: train(model, loss)))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("steps", [3, None])
def test_a_nan_that_comes_late(steps):
    model, numbers = mlp(), iter(range(99))

    def loss(x):
        return (model(x).square() * (next(numbers) != 6)).sqrt().sum()  # <- cause

    group = the_group(watched(lambda: train(model, loss, 9), steps), "non-finite")
    assert group.step == 7 and "<- cause" in line_of(group)


@pytest.mark.parametrize("guard", ["skips", "stops", "op raises"])
def test_a_loss_that_gets_no_backward_pass(guard):
    def program():
        model = mlp()
        optimizer = sgd(model)
        for step in range(5):
            y = (model(torch.ones(3)).square() + (1 if step != 1 else -99)).log()  # <- cause
            loss = (
                F.binary_cross_entropy(y.sigmoid(), torch.ones(1))
                if guard == "op raises"
                else y.sum()
            )
            if not math.isfinite(loss.item()):
                if guard == "skips":
                    continue
                raise RuntimeError("between you and me, the loss is NaN")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    group = the_group(
        watched(program, raises=None if guard == "skips" else "between"), "non-finite"
    )
    assert group.line and group.step in (2, 3) and "No backward pass" in group.message


def test_a_hook_that_makes_one():
    model = mlp()

    def loss(x):
        y = model(x).view(-1)  # <- cause
        y.register_hook(lambda gradient: gradient / 0)
        return y.sum()

    assert "A hook" in the_group(watched(lambda: train(model, loss)), "non-finite").message


def test_the_line_in_a_custom_backward(device):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            [x] = ctx.saved_tensors
            slope = 1 / x.relu()  # <- cause
            return gradient * slope * (x > 0)

    model = mlp(device=device)
    report = watched(lambda: train(model, lambda x: Spike.apply(-model(x).abs()).sum()))  # <- seen
    assert model[0].weight.isnan().all() and the_group(report, "non-finite").line


def test_the_callers_of_a_helper_that_is_given_nan_on_purpose():
    def squared_error(y, target):
        return (y - target).square()  # <- cause

    def loss(x):
        target = torch.ones(5, 1).masked_fill(~keep(x), float("nan"))  # <- masked
        return (squared_error(model(x), target) * keep(x)).sum()

    model = mlp()
    group = the_group(watched(lambda: train(model, loss)), "non-finite")
    assert "(squared_error(model(x), target)" in group.message


def test_gradients_that_are_cleaned_before_the_step_and_metrics_are_no_finding():
    def program():
        model = mlp()
        optimizer = sgd(model)
        for _ in range(4):
            y = model(torch.ones(3))
            metric = y[y > 1e9].mean()
            metric.item()
            (y + root_of_zero(model[2].bias)).sum().backward()
            model[2].bias.grad.nan_to_num_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert gradwalk.audit(model, lambda: (model(torch.ones(3)), metric.detach())).ok

    assert is_clean(watched(program))


def test_weights_that_the_optimizer_spoils():
    def program():
        model = nn.Embedding(4, 2).half()
        optimizer = torch.optim.Adam(model.parameters())
        for row in range(3):
            model(torch.tensor(row)).sum().backward()
            optimizer.step()  # <- cause
            optimizer.zero_grad()

    assert "eps" in the_group(watched(program), "non-finite").fix


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [None, "nan", "late", "bypassed"])
def test_a_loss_scaler(fault, fused):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    before = model[0].weight.clone()

    def program():
        scaler = torch.amp.GradScaler("cpu", 2.0 ** (8 if fault == "late" else 22))
        for step in range(20):
            with torch.autocast("cpu", torch.float16):
                y = model(torch.randn(5, 3)).float()  # <- cause
            is_zero = fault == "nan" or (fault == "late" and step > 8)
            optimizer.zero_grad()
            loss = ((y.square() + 1e-9) * (not is_zero)).sqrt().mean()  # <- cause
            scaler.scale(loss).backward()
            if fault == "bypassed":
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()

    report = watched(program, None if fault == "late" else 3)
    if fault is None:
        assert is_clean(report) and not torch.equal(before, model[0].weight)
    else:
        message = the_group(report, "non-finite").message
        assert ("skipped" in message) == (fault != "bypassed") == ("sqrt" in message)
        assert torch.equal(before, model[0].weight) == (fault == "nan")


@pytest.mark.parametrize("wrap", ["reentrant", "recomputed", "compiled"])
def test_a_nan_inside_a_node(wrap):
    model = mlp()
    compiled = torch.compile(lambda h: root_of_zero(h), backend="aot_eager")  # <- cause

    def loss(x):
        if wrap == "compiled":
            return compiled(model(x)).sum()
        is_reentrant = wrap == "reentrant"
        return checkpoint(root_of_zero, model(x), use_reentrant=is_reentrant).sum()  # <- cause

    message = the_group(watched(lambda: train(model, loss)), "non-finite").message
    assert ("sqrt" if wrap == "recomputed" else wrap) in message


def test_a_gradient_that_the_loss_is_made_from():
    model = mlp()

    def loss(x):
        y = model(x.requires_grad_()) + (x * 0).sqrt()  # <- cause
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum() + y.sum()

    assert "derivative" in the_group(watched(lambda: train(model, loss)), "non-finite").message


def test_a_plain_trace_launches_no_kernel_and_a_watch_hides_its_own(accelerator):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    model, x = mlp(device=accelerator), torch.ones(3).to(accelerator)
    with gradwalk.trace() as trace:
        model(x)
    assert trace._recorder.checks().unread() == []
    lists = []
    for manager in (contextlib.nullcontext(), gradwalk.watch(model)):
        seen = []
        with manager, Counter():
            model(x)
        lists.append(seen)
    assert lists[0] == lists[1]


def test_the_device_is_read_once_for_each_pass(accelerator, monkeypatch):
    model, reads, read = mlp(device=accelerator), [], batch._read
    monkeypatch.setattr(batch, "_read", lambda given: reads.append(len(given)) or read(given))
    with gradwalk.watch(model, steps=None) as watch:
        optimizer = sgd(model)
        for steps in (8, 5):
            reads.clear()
            train(model, lambda x: F.gelu(model(x)).sum(), steps, optimizer)
        assert sum(map(bool, reads)) == 5
    assert is_clean(watch.report)


@pytest.mark.cuda
def test_no_check_is_captured_into_a_cuda_graph():
    model, x = mlp(device="cuda"), torch.ones(3, device="cuda")
    model(x)
    with gradwalk.watch(model, sgd(model)) as watch, torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)
        checks = watch._session.loop.recorders()[0].checks()
        assert not checks.unread()
