"""The norms of each step, as the history and the callbacks give them. `.grad` is the oracle."""

import json
import math

import pytest
import torch
from torch import nn

import gradwalk
from gradwalk._debug.checks.norms import RankHistory, history_of
from gradwalk._debug.log.log import Log
from tests.debug.checks.helpers import mlp, sgd


def norms_of(model, scale=1):
    def norm(parameters):
        return math.hypot(*(float(p.grad.norm()) / scale for p in parameters if p.grad is not None))

    owners = {name: list(own.parameters(recurse=False)) for name, own in model.named_modules()}
    by_module = {f"gradient_norm/{name}": norm(own) for name, own in owners.items() if own}
    return {"gradient_norm": norm(model.parameters()), **by_module}


def loop(model, optimizers, steps, parts=1, scaler=None, loss_of=lambda y, step: y.square().mean()):
    """Returns the true values of each step."""
    device, truth = next(model.parameters()).device, []
    for step in range(1, steps + 1):
        model.zero_grad()
        losses = [loss_of(model(torch.randn(5, 3).to(device)), step) / parts for _ in range(parts)]
        for loss in losses:
            (scaler.scale(loss) if scaler else loss).backward()
        scale = scaler.get_scale() if scaler else 1
        truth.append({"loss": float(sum(losses).detach()), **norms_of(model, scale)})
        for optimizer in optimizers if scaler else ():
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for optimizer in optimizers:
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
    return truth


def assert_equal(calls, truth):
    assert [step for step, _ in calls] == list(range(1, len(truth) + 1))
    assert [values for _, values in calls] == [pytest.approx(each, rel=1e-4) for each in truth]
    assert {type(value) for _, values in calls for value in values.values()} == {float}


@pytest.mark.parametrize("parts", [1, 3])
def test_each_step_gets_the_norms_from_before_clipping(parts, device):
    model, calls = mlp(device=device), []
    with gradwalk.watch(model, on_step=lambda *call: calls.append(call)) as watch:
        truth = loop(model, [sgd(model)], 20, parts)
        assert len(calls) == 20 or device != "cpu"
    assert_equal(calls, truth)
    history = watch.report.history
    assert history.steps == list(range(1, 21)) and history.gradient_norms.keys() == {"0", "2"}
    assert history.loss == pytest.approx([each["loss"] for each in truth], rel=1e-4)
    assert history.gradient_norms["2"] == pytest.approx(
        [each["gradient_norm/2"] for each in truth], rel=1e-4
    )


@pytest.mark.parametrize("kind", ["two optimizers", "a scaler", "a frozen layer", "no optimizer"])
def test_the_form_of_the_loop_does_not_matter(kind):
    model, calls = mlp(), []
    model[0].requires_grad_(kind != "a frozen layer")
    with gradwalk.watch(model, on_step=lambda *call: calls.append(call)):
        owners = {"two optimizers": [model[0], model[2]], "no optimizer": []}.get(kind, [model])
        scaler = (
            torch.amp.GradScaler("cpu", 1024.0, growth_interval=3) if kind == "a scaler" else None
        )
        truth = loop(model, list(map(sgd, owners)), 12, scaler=scaler)
    assert_equal(calls, truth)


def test_a_spike_stays_in_a_long_history():
    model = mlp()
    with gradwalk.watch(model) as watch:
        truth = loop(
            model,
            [sgd(model)],
            1100,
            loss_of=lambda y, step: y.square().mean() * (500 if step == 333 else 1),
        )
    history = watch.report.history
    assert 128 < len(history.steps) <= 256 and history.steps[-1] == 1100
    spans = zip([0, *history.steps], history.steps)
    expected = [max(each["gradient_norm"] for each in truth[first:last]) for first, last in spans]
    assert history.gradient_norm == pytest.approx(expected, rel=1e-4)
    assert gradwalk.Report.from_json(watch.report.to_json()).history == history


def test_a_nan_is_stored_as_valid_json():
    model = mlp()
    with gradwalk.watch(model) as watch:
        loop(
            model,
            [sgd(model)],
            8,
            loss_of=lambda y, step: y.mean() * (math.nan if step == 7 else 1),
        )
    stored = json.loads(watch.report.to_json(), parse_constant=pytest.fail)
    assert stored["history"]["loss"][6] == "inf" and watch.report.history.loss[6] == math.inf
    assert gradwalk.Report.from_json(watch.report.to_json()) == watch.report


def test_an_audit_has_no_history():
    model = mlp()
    assert gradwalk.audit(model, lambda: model(torch.ones(3))).history is None


class Late(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        h = self[1](self[0](x))
        return self[2](h.detach() if self.calls >= 50 else h)


def test_a_finding_is_told_once_and_soon(device):
    model, told = Late(*mlp(device=device)), []
    with gradwalk.watch(
        model, on_finding=lambda group: told.append((group.cause, group.step, model.calls))
    ) as watch:
        loop(model, [sgd(model)], 200)
    [(cause, step, when)] = told
    assert (cause, step) == ("detached", 50) and when < 60
    [line] = [line for line in str(watch.report).splitlines() if line.startswith("  norm")]
    assert line.endswith("before step 50, and 0 at the end")


def test_what_later_steps_may_refute_is_told_only_at_the_end():
    def told_with(first_use):
        model, told = nn.ModuleDict({"net": mlp(), "spare": nn.Linear(1, 1)}), []
        model.forward = model.net.forward
        with gradwalk.watch(model, on_finding=told.append):
            loop(
                model,
                [sgd(model)],
                60,
                loss_of=lambda y, step: (model.spare(y) if step >= first_use else y).mean(),
            )
            assert not told
        return [group.cause for group in told]

    assert told_with(40) == [] and told_with(100) == ["unused"]


@pytest.mark.parametrize("option", ["on_step", "on_finding"])
def test_what_a_function_raises_reaches_the_loop(option):
    def stop(*_):
        raise InterruptedError

    model = Late(*mlp())
    with pytest.raises(InterruptedError), gradwalk.watch(model, **{option: stop}) as watch:
        loop(model, [sgd(model)], 200)
    assert model.calls < 60 and not watch.report.ok and "fault of its own" not in str(watch.report)


def test_a_function_must_be_callable():
    with pytest.raises(TypeError, match="on_step is of type dict"):
        gradwalk.watch(mlp(), on_step={})


def log_of_shard(gradients, copies):
    """Returns the log of a rank that has these gradients of one module, a row for each step."""
    norms = gradients.norm(dim=1).expand(2, -1).numpy().tobytes()
    steps = list(range(1, len(gradients) + 1))
    own = RankHistory(steps, [0.0] * len(steps), ["", "layer"], norms, {"layer": copies})
    return Log(of_rank={RankHistory.__module__: own})


def test_a_shard_counts_once_and_only_the_steps_that_all_ranks_have_reported():
    whole = torch.randn(5, 6)
    whole[1, 0] = math.inf
    left, right = whole.chunk(2, dim=1)
    logs = dict(enumerate(log_of_shard(own, 2) for own in (left, right, left, right[:4])))
    history = history_of(logs)
    assert history.steps == [1, 2, 3, 4]
    assert history.gradient_norm == pytest.approx(whole[:4].norm(dim=1).tolist(), rel=1e-5)
    alone = history_of({0: logs[0]})
    assert alone.gradient_norms["layer"] == pytest.approx(left.norm(dim=1).tolist(), rel=1e-5)
