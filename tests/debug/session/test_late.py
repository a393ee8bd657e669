"""A default watch vouches for every step. The weights before and after are the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwalk
from gradwalk._debug.session import guard, session
from tests import simulated_device
from tests.debug.checks.helpers import is_clean, mlp, sgd, the_group, the_warning, watched
from tests.debug.session.test_every_step_traced import transformer_step

#: The first step that goes wrong. No checkup falls on it or on its neighbours.
LATE, STEPS = 42, 100


def loop(model, loss, optimizer=None, after_pass=lambda step: None, steps=STEPS):
    """Return the names of the parameters that have stood still since LATE."""
    optimizer, device = optimizer or sgd(model), next(model.parameters()).device
    for step in range(1, steps + 1):
        if step == LATE:
            before = {name: each.detach().clone() for name, each in model.named_parameters()}
        optimizer.zero_grad()
        loss(torch.randn(5, 3).to(device), step).backward()
        if after_pass(step) != "skip":
            optimizer.step()  # <- cause
    return {name for name, each in model.named_parameters() if torch.equal(each, before[name])}


def report_and_still(model, *args, **options):
    with gradwalk.watch(model) as watch:
        still = loop(model, *args, **options)
    return watch.report, still


def assert_found(report, still, cause):
    group = the_group(report, cause)
    assert group.step == LATE and report.complete, report
    assert {finding.name for finding in group.findings} == still != set()
    return group


def test_a_cut(device):
    model = mlp(device=device)

    def loss(x, step):
        h = model[:2](x)
        return model[2](h.detach() if step >= LATE else h).square().mean()  # <- cause

    assert assert_found(*report_and_still(model, loss), "detached").line


@pytest.mark.slow
def test_a_cut_inside_compiled_code():
    model = mlp()

    @torch.compile(backend="aot_eager")
    def forward(x, is_cut):
        h = model[1](model[0](x))
        return model[2](h.detach() if is_cut else h).square().mean()  # <- cause

    with gradwalk.watch(model) as watch:
        loop(model, lambda x, step: forward(x, step >= LATE))
    assert model[0].weight.grad is None or not model[0].weight.grad.any()
    group = the_group(watch.report, "detached")
    assert group.step == LATE and group.line


def test_a_cut_in_the_very_last_steps_is_no_all_clear():
    """The loop has changed so often that tracing has to wait."""

    def report(steps):
        model = mlp()

        def loss(x, step):
            h = model[:2](x)
            is_cut = step % 2 == 0 if step < 150 else step > 190
            return model[2](h.detach() if is_cut else h).square().mean()  # <- cause

        with gradwalk.watch(model, steps=steps) as watch:
            loop(model, loss, steps=200)
        return watch.report

    assert not report(3).ok
    assert the_group(report(None), "detached").step == 191


@pytest.mark.parametrize("weight", [0.0, 0.5])
@pytest.mark.parametrize(
    "kind, words", [(float, "other than zero"), (torch.tensor, "other factor")]
)
def test_a_factor_that_turns_to_zero_for_good(weight, kind, words, device):
    model = mlp(device=device)

    def loss(x, step):
        h = model[:2](x) * (kind(weight) if step >= LATE else 1.0)  # <- cause
        return (model[2](h + 1) - x[:, :1]).square().mean()

    report, still = report_and_still(model, loss)
    if weight:
        assert is_clean(report) and not still
    else:
        assert words in assert_found(report, still, "zero-gradient").fix


@pytest.mark.parametrize("stops", [True, False])
def test_an_optimizer_that_stops_stepping(stops):
    model = mlp()
    report, still = report_and_still(
        model,
        lambda x, step: model(x).square().mean(),
        after_pass=lambda step: "skip" if stops and step >= LATE else None,
    )
    assert assert_found(report, still, "not-in-optimizer") if stops else is_clean(report)


def scheduled(rate):
    model = mlp()
    optimizer = sgd(model)
    return report_and_still(
        model,
        lambda x, step: model(x).square().mean(),
        optimizer,
        lambda step: optimizer.param_groups[0].update(lr=rate(step)),
    )


def test_a_rate_that_vanishes():
    assert_found(*scheduled(lambda step: 0.01 * (step < LATE)), "no-update")


def test_a_rate_of_zero_at_the_tail_of_a_schedule_is_fine():
    assert is_clean(scheduled(lambda step: 0.01 * (step < STEPS - 12))[0])


def test_a_rate_that_turns_negative():
    report, _ = scheduled(lambda step: 0.01 * (1 - (step + 0.5) / LATE))
    assert the_warning(report, "negative-rate").step == LATE
    assert is_clean(scheduled(lambda step: 0.01 * max(0.0, 1 - step / STEPS))[0])


def test_a_term_that_goes_idle():
    model = mlp()

    def loss(x, step):
        y = model(x)
        penalty = y.abs().mean() if step < LATE else y.detach().abs().mean()  # <- cause
        return y.square().mean() + penalty

    assert the_warning(report_and_still(model, loss)[0], "detached").step == LATE


@pytest.mark.parametrize("is_in_loss", [True, False])
def test_a_nan(is_in_loss, device):
    model = mlp(device=device)

    def loss(x, step):
        y = model(x).square()
        shifted = y - 99 * (step == LATE) if is_in_loss else y * (step != LATE)
        return shifted.sqrt().mean()  # <- cause

    report, _ = report_and_still(model, loss)
    group = the_group(report, "non-finite")
    assert model[0].weight.isnan().any() and group.step == LATE
    assert group.line if device == "cpu" else "--steps all" in group.fix


def test_an_explosion_names_its_step():
    model = mlp()

    def loss(x, step):
        return model(x).square().mean() * 1.6 ** max(0, step - LATE)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    report, _ = report_and_still(model, loss, optimizer, steps=70)
    [warning] = report.warnings
    assert warning.cause == "exploding-gradient" and LATE < warning.step < LATE + 10


@pytest.mark.parametrize("goes_back", [True, False])
def test_training_in_eval_mode(goes_back):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))

    def loss(x, step):
        if step == LATE:
            model.eval()  # <- cause
            model.train(goes_back)
        return model(x).square().mean()

    report, _ = report_and_still(model, loss)
    assert is_clean(report) if goes_back else the_warning(report, "left-in-eval").step == LATE


def test_the_headline_says_only_what_held_to_the_end():
    model = mlp()

    def loss(x, step):
        model[0].requires_grad_(step < LATE)
        return model(x).square().mean()

    report, still = report_and_still(model, loss)
    assert is_clean(report) and len(still) == 2
    assert str(report).startswith("2 trained parameters get a gradient and move; 2 others stopped")


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_101st_model_of_a_search_is_judged_like_the_first(by_hand):
    def program():
        for trial in range(1, 102):
            model = mlp()
            optimizer = None if by_hand else sgd(model)
            for _ in range(5):
                model.zero_grad()
                h = model[:2](torch.randn(5, 3))
                model[2](h.detach() if trial == 101 else h).square().mean().backward()  # <- cause
                if optimizer:
                    optimizer.step()

    assert len(the_group(watched(program), "detached").findings) == 2


def test_a_model_that_teaches_the_next_is_not_cut_off():
    def fit(model, target):
        for _ in range(60):
            model.zero_grad()
            F.mse_loss(model(x := torch.randn(5, 3)), target(x)).backward()
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0.01 * each.grad

    def program():
        teacher = mlp()
        fit(teacher, lambda x: x[:, :1])
        fit(mlp(), torch.no_grad()(lambda x: teacher(-x)))

    report = watched(program)
    assert is_clean(report) and len(report.findings) == 8


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_loop_that_dies_is_never_ok(error):
    model = mlp()

    def after_pass(step):
        if step == LATE:
            raise error

    with pytest.raises(error), gradwalk.watch(model) as watch:
        loop(model, lambda x, step: model(x).sum(), after_pass=after_pass)
    assert not watch.report.ok and not watch.report.complete


@pytest.mark.simulated
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_steady_step_adds_few_kernels_and_never_waits(is_fused):
    model, step = transformer_step(4, simulated_device.NAME, is_fused)

    def count():
        with simulated_device.counting() as counts:
            step()
        return counts

    plain = [count() for _ in range(2)][-1]
    with gradwalk.watch(model) as watch:
        steps = [count() for _ in range(STEPS)]
    assert is_clean(watch.report) and plain["waits"] == 0 < steps[0]["waits"]
    for each in steps[4:]:
        assert plain["kernels"] < each["kernels"] <= 1.1 * plain["kernels"], (each, plain)
        assert each["waits"] == 0


@pytest.mark.simulated
def test_no_kernel_is_added_during_a_capture(monkeypatch):
    """The simulated device has no graphs, so those of CUDA are made to do nothing."""
    for method in ("capture_begin", "capture_end"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, method, lambda graph: None)
    model, step = transformer_step(1, simulated_device.NAME)

    def captured():
        torch.cuda.CUDAGraph.capture_begin(model)
        with simulated_device.counting() as counts:
            step()
        torch.cuda.CUDAGraph.capture_end(model)
        return counts

    plain = [captured() for _ in range(2)][-1]
    with gradwalk.watch(model):
        assert [captured() for _ in range(8)] == [plain] * 8


@pytest.mark.cuda
def test_a_steady_step_never_synchronises_on_a_gpu():
    model, step = transformer_step(2, "cuda")
    with gradwalk.watch(model) as watch, torch.profiler.profile() as profile:
        for _ in range(8):
            step()
        with torch.profiler.record_function("steady"):
            for _ in range(20):
                step()
    [steady] = (event for event in profile.events() if event.name == "steady")
    waits = (event.time_range.start for event in profile.events() if "Synchronize" in event.name)
    assert not any(steady.time_range.start < at < steady.time_range.end for at in waits)
    assert is_clean(watch.report)


@pytest.mark.parametrize("is_debugged", [False, True])
def test_only_a_contributor_sees_the_traceback_of_a_fault(is_debugged, monkeypatch, capsys):
    monkeypatch.setattr(guard, "IS_DEBUGGED", is_debugged)
    monkeypatch.setattr(session.Session, "_observe_step", lambda *_: 1 / 0)
    model = mlp()
    report, _ = report_and_still(model, lambda x, step: model(x).sum())
    assert not report.complete and ("Traceback" in capsys.readouterr().err) == is_debugged
